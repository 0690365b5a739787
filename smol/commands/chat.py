"""The conversation that `smol run` holds on a terminal."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

import smol
from smol.commands.replies import stream_reply, tell_statistics, with_progress
from smol.commands.signals import SIGNALS
from smol.commands.terminal import tell
from smol.reporter import Reporter

_FENCE = '"""'
_HELP = f"""\
/clear  Forget the conversation
/regen  Replace the last reply
/exit   Leave, as /bye and Ctrl-D do
{_FENCE}     Start or end a message of several lines
Ctrl-C  Stop a reply"""


def converse(
    model: "smol.Model", chat: "smol.Chat", sampling: "smol.Sampling", max_tokens: int | None, reporter: Reporter
) -> None:
    with suppress(ImportError):
        import_module("readline")  # Gives `input` editing and history.
    tell("Send a message, or /help.")
    for message in _messages():
        command = message.strip()
        if command in ("/exit", "/bye", "/quit"):
            return
        if command == "/clear":
            chat.clear()
            tell("The conversation is forgotten.")
        elif command != "/regen" and re.fullmatch(r"/(\w+|\?)", command):
            tell(_HELP)
        elif command:
            try:
                if command == "/regen":
                    reply = chat.regenerate(sampling, max_tokens)
                else:
                    reply = chat.send(message, sampling, max_tokens)
            except smol.SmolError as refusal:  # Nothing has run, so the conversation can go on.
                tell(f"Error: {refusal}" + (" /clear starts afresh." if chat.messages else ""))
                continue
            stream_reply(_until_ctrl_c(reply, reporter))
            tell_statistics(model, reply)


class _PromptAbandoned(BaseException):
    """Not an Exception, so that no handler on its way takes it for a failure."""


def _until_ctrl_c(reply: "smol.Reply", reporter: Reporter) -> Iterator[str]:
    """Stops between two tokens. Before the first, which may be far off, it abandons the executor's step."""
    presses: list[None] = []

    def on_ctrl_c() -> None:
        if not reply.tokens:
            raise _PromptAbandoned
        presses.append(None)

    with suppress(_PromptAbandoned), SIGNALS.divert_ctrl_c(on_ctrl_c):
        for piece in with_progress(reply, reporter):
            yield piece
            if presses:
                return


def _messages() -> Iterator[str]:
    try:
        while True:
            message = _read_line(">>> ")
            if message.startswith(_FENCE):
                message = message.removeprefix(_FENCE)
                while not message.rstrip().endswith(_FENCE):
                    message += "\n" + _read_line("... ")
                message = message.rstrip().removesuffix(_FENCE).strip("\n")
            yield message
    except EOFError:
        tell("")


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would put it among the replies.
    return input()
