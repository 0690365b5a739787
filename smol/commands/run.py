from typing import Annotated

import typer

import smol
from smol.commands.chat import converse
from smol.commands.options import (
    Backend,
    Context,
    Draft,
    Experts,
    Flash,
    Folder,
    Headless,
    Json,
    Kv,
    On,
    Ram,
    RouteBias,
    Source,
    Sparsity,
    Think,
    Threads,
    run_options,
)
from smol.commands.progress import ConsoleReporter
from smol.commands.prompt import gather_prompt
from smol.commands.replies import stream_reply, tell_statistics, with_progress
from smol.commands.terminal import write_json
from smol.errors import SmolError


def run(
    source: Source,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="What to ask or complete.")] = None,
    prompt_option: Annotated[str | None, typer.Option("-p", "--prompt", metavar="TEXT", help="As PROMPT.")] = None,
    file: Annotated[
        str | None, typer.Option("-f", "--file", metavar="FILE", help="Text that goes before the prompt.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Complete the text, without the chat template.")] = False,
    system_prompt: Annotated[
        str | None, typer.Option("--system-prompt", metavar="TEXT", help="Default: the chat template's.")
    ] = None,
    thinking: Think = None,
    max_tokens: Annotated[
        int, typer.Option("-n", "--max-tokens", metavar="TOKENS", min=-1, help="Most new tokens. -1 is no limit.")
    ] = -1,
    temperature: Annotated[float, typer.Option("--temp", metavar="T", help="Temperature. 0 is greedy.")] = 0.8,
    top_k: Annotated[int, typer.Option("--top-k", metavar="K", help="Draw from the K best tokens. 0 is off.")] = 40,
    top_p: Annotated[
        float, typer.Option("--top-p", metavar="P", help="Draw from the best tokens that add up to P. 1 is off.")
    ] = 0.95,
    min_p: Annotated[
        float, typer.Option("--min-p", metavar="P", help="Drop tokens under P times as likely as the best. 0 is off.")
    ] = 0.05,
    repeat_penalty: Annotated[
        float, typer.Option("--repeat-penalty", metavar="R", help="Penalise recent tokens. 1 is off.")
    ] = 1.0,
    seed: Annotated[int | None, typer.Option("-s", "--seed", metavar="SEED", help="Default: random.")] = None,
    device: On = "local",
    folder: Folder = None,
    headless: Headless = False,
    backend: Backend = "auto",
    threads: Threads = None,
    context: Context = None,
    kv: Kv = "f16",
    ram: Ram = None,
    flash: Flash = None,
    experts: Experts = None,
    route_bias: RouteBias = 0.0,
    sparsity: Sparsity = 0.0,
    draft: Draft = None,
    as_json: Json = False,
) -> None:
    """Answer a prompt, or chat.

    Piped input goes before the prompt. With no prompt, on a terminal, this chats.
    """
    if prompt is not None and prompt_option is not None:
        raise typer.BadParameter("give the prompt once, as an argument or with -p.")
    if raw and (system_prompt is not None or thinking is not None):
        flag = "--system-prompt" if thinking is None else "--think or --no-think"
        raise typer.BadParameter(f"{flag} is part of the chat template, which --raw skips.")
    try:
        sampling = smol.Sampling(
            temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repeat_penalty=repeat_penalty, seed=seed
        )
    except SmolError as error:
        raise typer.BadParameter(str(error)) from error
    options = run_options(
        backend, threads, context, kv, ram, flash, experts, route_bias, sparsity, draft, device, folder, headless
    )
    limit = None if max_tokens == -1 else max_tokens
    reporter = ConsoleReporter()
    text = gather_prompt(prompt_option if prompt is None else prompt, file, reporter)
    if text is None and (raw or as_json):
        raise typer.BadParameter(f"{'--raw' if raw else '--json'} needs a prompt: an argument, -p, -f or a pipe.")

    with smol.Model(source, options, reporter=reporter) as model:
        if text is None:
            converse(model, model.chat(system_prompt, thinking=thinking), sampling, limit, reporter)
            return
        answer = model.complete if raw else model.chat(system_prompt, thinking=thinking).send
        reply = answer(text, sampling, limit)
        if as_json:
            next(with_progress(reply, reporter), None)
            write_json(_describe(model, reply.finish()))
        else:
            stream_reply(with_progress(reply, reporter))
        tell_statistics(model, reply)


def _describe(model: "smol.Model", reply: "smol.Reply") -> dict[str, object]:
    return {
        "text": reply.text,
        "tokens": reply.tokens,
        "prompt_tokens": reply.prompt_tokens,
        "cached_tokens": reply.cached_tokens,
        "stop_reason": reply.stop_reason,
        "backend": model.backend,
        "isa": model.isa,
        "threads": model.threads,
        "context": model.context,
        "prefill_tok_s": reply.prefill_tok_s,
        "decode_tok_s": reply.decode_tok_s,
        "peak_ram_bytes": model.peak_ram_bytes(),
        "interpreter_ram_bytes": model.interpreter_ram_bytes(),
        "flash_bytes_per_token": reply.flash_bytes_per_token,
        "hit_rate": reply.hit_rate,
        "flash_busy": reply.flash_busy,
        "emulated": model.emulated,
        "device": model.device,
        "link_ms": reply.link_ms,
        "tokens_per_pass": reply.tokens_per_pass,
    }
