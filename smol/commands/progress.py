"""Notes and progress on stderr: bars on a terminal, plain lines anywhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from smol.commands.terminal import printable, tell
from smol.reporter import Reporter

if TYPE_CHECKING:
    from rich.progress import Progress


class ConsoleReporter(Reporter):
    def __init__(self) -> None:
        self._bars: Progress | None = None

    def note(self, text: str) -> None:
        tell(f"Note: {text}")  # While bars show, Rich takes over stderr and prints above them.

    @contextmanager
    def task(self, description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        if sys.stderr is None or not sys.stderr.isatty():
            tell(f"{description}...")
            yield lambda amount: None
            return
        with self._show_bars() as bars:
            task = bars.add_task(printable(description), total=total)
            try:
                yield partial(bars.advance, task)
            finally:
                bars.remove_task(task)

    @contextmanager
    def _show_bars(self) -> Iterator["Progress"]:
        """Tasks inside a task share its display."""
        if self._bars is not None:
            yield self._bars
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,  # Drawing takes a core from the work, which may be being timed.
        )
        try:
            with self._bars:
                yield self._bars
        finally:
            self._bars = None
