"""The files of the prompt cache: private, checksummed, within a size limit, and kept out of the page cache.

A file is a header, its tokens as int32, then pieces of equal size but for the last. Each piece follows its CRC-32,
which starts from that of the file's name, header and tokens and of the piece's number.
"""

import os
import shutil
import struct
import sys
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, TypeVar

FORMAT_VERSION = 1

_MAGIC = b"smol-kv\n"
_HEADER = struct.Struct("<8sII")  # The magic, the version and the count of tokens.
_MAX_TOKENS = 1024  # In a header.
_MAX_FILES = 4096  # They are listed for each long prompt.
_SPARE_DISK_BYTES = 500_000_000
_ABANDONED_SECONDS = 3600
_PIECES_AHEAD = 3
_F_NOCACHE = 48  # Apple's.

_Item = TypeVar("_Item")


class PromptFiles:
    """One model's folder. The limit is shared with the folders beside it. Damage raises OSError, as other faults do."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self.limit_bytes = folder, limit_bytes
        self._worker = ThreadPoolExecutor(1)  # Waits for the disk, so that the model need not.
        self._unsynced: dict[str, Future[None]] = {}
        self._buffers: deque[bytearray] = deque()  # Fresh pages for each piece would cost more than its reading.

    def names(self) -> set[str]:
        self._unsynced = {name: work for name, work in self._unsynced.items() if not work.done()}
        with suppress(OSError):
            return {*self._unsynced, *os.listdir(self._folder)}  # noqa: PTH208
        return set(self._unsynced)

    def newest(self, names: Iterable[str], n: int) -> list[str]:
        def age(name: str) -> int:
            with suppress(OSError):
                return -(self._folder / name).stat().st_mtime_ns
            return -time.time_ns()

        return sorted(names, key=age)[:n]

    def tokens(self, name: str) -> list[int]:
        """Unchecked, until a piece has been read."""
        with self._open(name, is_streamed=False) as file:
            return [token for (token,) in struct.iter_unpack("<i", _read_header(file)[_HEADER.size :])]

    def pieces(self, name: str, piece_bytes: int, total_bytes: int, first: int = 0) -> Iterator[memoryview]:
        """From number `first`, up to so many bytes from the start. Only the last few that were given are valid."""
        with self._open(name, is_streamed=True) as file:
            header = _read_header(file)
            file.seek(first * (4 + piece_bytes), os.SEEK_CUR)
            for index, at in enumerate(range(first * piece_bytes, total_bytes, max(1, piece_bytes)), first):
                piece = self._buffer(4 + min(piece_bytes, total_bytes - at))
                if file.readinto(piece) != len(piece) or piece[:4] != _checksum(name, header, index, piece[4:]):
                    raise _DamageError
                yield piece[4:]

    def read_ahead(self, items: Iterator[_Item]) -> Iterator[_Item]:
        """The next few are read and checked while the caller uses one."""
        with ThreadPoolExecutor(1) as reader:
            ahead = deque(reader.submit(next, items, None) for _ in range(_PIECES_AHEAD))
            while (item := ahead.popleft().result()) is not None:
                ahead.append(reader.submit(next, items, None))
                yield item
        self._buffers.clear()

    def write(self, name: str, tokens: Sequence[int], pieces: Iterable[bytes | bytearray], size_bytes: int) -> None:
        self._folder.parent.parent.mkdir(parents=True, exist_ok=True)
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(0o700, exist_ok=True)
        if shutil.disk_usage(self._folder).free < size_bytes + _SPARE_DISK_BYTES:
            raise OSError("The disk is nearly full.")
        partial = self._folder / f".{os.urandom(8).hex()}.partial"
        header = _HEADER.pack(_MAGIC, FORMAT_VERSION, len(tokens)) + struct.pack(f"<{len(tokens)}i", *tokens)
        try:
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                _bypass_cache(file)
                file.write(header)
                for index, piece in enumerate(pieces):
                    file.writelines((_checksum(name, header, index, piece), piece))
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        self._unsynced[name] = self._worker.submit(_publish, partial, self._folder / name)

    def remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def note_use(self, names: Sequence[str], *, may_evict: bool = False) -> None:
        """The last names will be the first of these to go, as a block is useless without those before it."""
        self._worker.submit(_touch, self._folder, list(names))
        if may_evict:
            self._worker.submit(_evict, self._folder.parent, self.limit_bytes)

    def close(self) -> None:
        self._worker.shutdown()

    def _buffer(self, size: int) -> memoryview:
        oldest = self._buffers.popleft() if len(self._buffers) > _PIECES_AHEAD else bytearray()
        self._buffers.append(oldest if len(oldest) >= size else bytearray(size))
        return memoryview(self._buffers[-1])[:size]

    @contextmanager
    def _open(self, name: str, *, is_streamed: bool) -> Iterator[BufferedReader]:
        if work := self._unsynced.get(name):
            work.result()
        try:
            with (self._folder / name).open("rb") as file:
                _bypass_cache(file)
                _advise(file, "POSIX_FADV_SEQUENTIAL" if is_streamed else "POSIX_FADV_RANDOM")
                try:
                    yield file
                finally:
                    _advise(file, "POSIX_FADV_DONTNEED")
        except _DamageError:
            (self._folder / name).unlink(missing_ok=True)
            raise


class _DamageError(OSError):
    pass


def _read_header(file: BinaryIO) -> bytes:
    start = file.read(_HEADER.size)
    magic, version, n_tokens = _HEADER.unpack(start.ljust(_HEADER.size, b"\xff"))
    if (magic, version) != (_MAGIC, FORMAT_VERSION) or n_tokens > _MAX_TOKENS:
        raise _DamageError
    if len(tokens := file.read(4 * n_tokens)) != 4 * n_tokens:
        raise _DamageError
    return start + tokens


def _checksum(name: str, header: bytes, index: int, piece: bytes | bytearray | memoryview) -> bytes:
    return zlib.crc32(piece, zlib.crc32(f"{name} {index}".encode() + header)).to_bytes(4, "little")


def _bypass_cache(file: BinaryIO) -> None:
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(file, _F_NOCACHE, 1)


def _advise(file: BinaryIO, advice: str) -> None:
    with suppress(AttributeError, OSError):
        os.posix_fadvise(file.fileno(), 0, 0, getattr(os, advice))


def _publish(partial: Path, path: Path) -> None:
    try:
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
            _advise(file, "POSIX_FADV_DONTNEED")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _touch(folder: Path, names: Sequence[str]) -> None:
    now = time.time_ns()
    for index, name in enumerate(names):
        with suppress(OSError):
            os.utime(f"{folder}/{name}", ns=(now - 1000 * index,) * 2)


def _evict(root: Path, limit_bytes: int) -> None:
    """The least lately used go first. Another smol may be doing the same."""
    files = []
    for entry in _entries(root):
        with suppress(OSError):
            status = entry.stat()
            if not entry.name.endswith(".partial"):
                files.append((status.st_mtime_ns, status.st_size, entry.path))
            elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                Path(entry).unlink()
    total_bytes = 0
    for n_kept, (_, size_bytes, path) in enumerate(sorted(files, reverse=True)):
        total_bytes += size_bytes
        if total_bytes > limit_bytes or n_kept >= _MAX_FILES:
            with suppress(OSError):
                Path(path).unlink()
                Path(path).parent.rmdir()  # If that was its last file.


def _entries(root: Path) -> Iterator[os.DirEntry[str]]:
    """A Path for each of thousands would hold up the thread that decodes."""
    for folder in root.iterdir():
        with suppress(OSError), os.scandir(folder) as entries:
            yield from entries
