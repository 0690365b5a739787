"""What the benchmarks share."""

import statistics
from collections.abc import Iterable, Sequence

from smol.devices import probe
from smol.kernels.build import native_executor


def memory_bytes_per_s(size_bytes: int, threads: int) -> float:
    return probe.memory_bytes_per_s(native_executor(), size_bytes, threads)


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, then the least and the greatest."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def print_header(*names: str) -> None:
    print_row(names)
    print_row("---" for _ in names)


def print_row(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)
