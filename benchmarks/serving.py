"""What serving adds to a token's time, and its memory under load: `python -m benchmarks.serving MODEL`."""

import argparse
import http.client
import json
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import psutil

import smol
from benchmarks.measuring import SMOL, print_header, print_row, spread

STORY = "Once upon a time, in a small village by the sea, there lived"
N_CLIENTS, N_REQUESTS, N_LOAD_TOKENS = 16, 200, 16


@contextmanager
def started_server(model: str, threads: int) -> Iterator[tuple[int, psutil.Process]]:
    command = [*SMOL, "serve", model, "--port", "0", "-t", str(threads)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        assert child.stderr
        try:
            banner = next(line for line in child.stderr if line.startswith("Serving"))
            threading.Thread(target=deque, args=(child.stderr, 0), daemon=True).start()  # Discards the log.
            yield int(banner.rpartition(":")[2]), psutil.Process(child.pid)
        finally:
            child.terminate()
            child.wait()


def stream(port: int, *, leaves: bool = False, **body: Any) -> str:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}))
        text = ""
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                text += json.loads(line.removeprefix(b"data: "))["choices"][0]["text"]
                if leaves:
                    break
        return text


def seconds_of(work: Callable[[], object]) -> float:
    began = perf_counter()
    work()
    return perf_counter() - began


def compare_speed(model: smol.Model, port: int, n_tokens: int, n_rounds: int) -> None:
    """From the request to the last token, so HTTP's own time counts too. Both sides have the prompt cached."""
    print_header("sampling", "plain, ms a token", "served", "added, %")
    for name, temperature in (("sampled", 0.8), ("greedy", 0)):
        sampling = smol.Sampling(temperature=temperature, seed=1)
        serve = partial(stream, port, prompt=STORY, temperature=temperature, seed=1, max_tokens=n_tokens)

        def generate(sampling: smol.Sampling = sampling) -> smol.Reply:
            return model.complete(STORY, sampling, n_tokens).finish()

        reply = generate()
        assert serve() == reply.text, "The replies differ."
        rounds = []
        for number in range(n_rounds):
            order = -1 if number % 2 else 1
            rounds.append([seconds_of(work) for work in (generate, serve)[::order]][::order])
        plain, served = ([1000 * seconds / len(reply.tokens) for seconds in side] for side in zip(*rounds, strict=True))
        print_row([name, spread(plain), spread(served), spread([100 * (b / a - 1) for a, b in rounds], 1)])


def follow_memory(model: smol.Model, port: int, server: psutil.Process, n_waves: int) -> None:
    def prompt(seed: int) -> str:
        return f"Chapter {seed}. {STORY}"

    def request(seed: int) -> str | None:
        leaves = seed % 3 == 0
        text = stream(port, leaves=leaves, prompt=prompt(seed), seed=seed, max_tokens=200 if leaves else N_LOAD_TOKENS)
        return None if leaves else text

    def show(n_sent: int, n_equal: str) -> None:
        executors_bytes = sum(child.memory_info().rss for child in server.children())
        print_row([str(n_sent), n_equal, f"{server.memory_info().rss / 1e6:.1f}", f"{executors_bytes / 1e6:.1f}"])

    print_header("requests", "finished replies equal to plain ones", "server, MB", "executor, MB")
    show(0, "")
    for wave in range(n_waves):
        seeds = range(wave * N_REQUESTS, (wave + 1) * N_REQUESTS)
        with ThreadPoolExecutor(N_CLIENTS) as clients:
            texts = dict(zip(seeds, clients.map(request, seeds), strict=True))
        matches = [
            text == model.complete(prompt(seed), smol.Sampling(seed=seed), N_LOAD_TOKENS).finish().text
            for seed, text in texts.items()
            if text is not None
        ]
        show(seeds.stop, f"{sum(matches)} of {len(matches)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-n", "--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--waves", type=int, default=2, help=f"Each is {N_REQUESTS} requests.")
    arguments = parser.parse_args()
    with (
        smol.Model(arguments.model, smol.RunOptions(threads=arguments.threads)) as model,
        started_server(arguments.model, model.threads) as (port, server),
    ):
        compare_speed(model, port, arguments.tokens, arguments.rounds)
        print()
        follow_memory(model, port, server, arguments.waves)


if __name__ == "__main__":
    main()
