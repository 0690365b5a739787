"""What the benchmarks share."""

import statistics
import struct
from collections.abc import Iterable, Sequence
from contextlib import closing

from smol.devices.link import Link, Request
from smol.kernels.build import native_executor

MIN_PROBE_BYTES = 1 << 20


def memory_bytes_per_s(size_bytes: int, threads: int) -> float:
    """The rate of reading this many bytes over and over, at the best of 1 to 8 prefetched streams a thread."""
    with closing(Link([native_executor(), str(threads)])) as link:
        reply = link.call(Request.BANDWIDTH, struct.pack("<Q", max(size_bytes, MIN_PROBE_BYTES)))
    return float(struct.unpack("<d", reply)[0])


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, then the least and the greatest."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def print_header(*names: str) -> None:
    print_row(names)
    print_row("---" for _ in names)


def print_row(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)
