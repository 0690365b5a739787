"""A real model in a budget: its speed and reads beside the plan's, its tokens, and its memory, watched from outside."""

import argparse
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

import smol
from benchmarks.measuring import print_header, print_row, spread
from benchmarks.prompts import CONTEXT, GREEDY, add_arguments, budget_options, resident_replies

WATCH_SECONDS = 0.005


@contextmanager
def watching_children() -> Iterator[list[int]]:
    """Yields a list of the samples so far, each the resident memory of all child processes."""
    samples, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(WATCH_SECONDS):
            with suppress(psutil.Error):
                samples.append(sum(child.memory_info().rss for child in psutil.Process().children()))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    arguments = parser.parse_args()
    options, expected = budget_options(arguments), resident_replies(arguments)
    plan = smol.plan(arguments.model, options)
    with smol.Model(arguments.model, options) as model:
        replies = [model.chat().send(text, GREEDY, arguments.n).finish() for text, _ in expected]
    # A run of its own, since watching takes time from the executor.
    with watching_children() as samples, smol.Model(arguments.model, options) as model:
        long_text = " ".join(text for text, _ in expected * 8)[: 2 * CONTEXT]
        for text in (expected[0][0], long_text, expected[-1][0]):
            model.chat().send(text, GREEDY, 4).finish()
        peak_bytes = max(*samples, model.peak_ram_bytes())
    n_same = sum(reply.tokens == exact.tokens for reply, (_, exact) in zip(replies, expected, strict=True))
    print_header("tok/s", "plan", "MB a token", "plan", "hits", "flash busy", "peak MB", "same tokens")
    print_row(
        [
            spread([reply.decode_tok_s for reply in replies]),
            f"{plan.predicted_tok_s:.2f}",
            spread([reply.flash_bytes_per_token / 1e6 for reply in replies], 1),
            f"{plan.flash_bytes_per_token / 1e6:.1f}",
            spread([reply.hit_rate for reply in replies]),
            spread([reply.flash_busy for reply in replies]),
            f"{peak_bytes / 1e6:.1f}",
            f"{n_same} of {len(replies)}",
        ]
    )


if __name__ == "__main__":
    main()
