"""What smol keeps between runs, as named entries that can be listed, locked and removed.

An entry is a folder, `KIND/NAME` under the cache: `models/...` holds a packed model, `executors/...` a build,
and `usage/...` how often a model's experts were used.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from smol.errors import SmolError
from smol.files import cache_dir
from smol.formats.split_files import sibling_parts
from smol.models.hub import is_hub_id
from smol.reporter import SILENT, Reporter

if TYPE_CHECKING:
    from filelock import FileLock

_KINDS = {"models": "model", "executors": "executor", "usage": "usage"}


@dataclass(frozen=True)
class CacheEntry:
    name: str
    kind: str
    path: Path
    bytes: int


def list_cache() -> list[CacheEntry]:
    return [
        CacheEntry(folder.name, kind, folder, _size_bytes(folder))
        for parent, kind in _KINDS.items()
        for folder in sorted((cache_dir() / parent).glob("*"))
        if folder.is_dir()
    ]


def remove_from_cache(names: Iterable[str], *, reporter: Reporter = SILENT) -> list[CacheEntry]:
    """Remove entries by name, or models by the source that they came from. One unknown name removes nothing."""
    entries = {entry.name: entry for entry in list_cache()}
    chosen = {}
    for name in [names] if isinstance(names, str) else names:
        entry = entries.get(name) or entries.get(model_folder(name).name)
        if entry is None:
            raise SmolError(f"The cache has nothing named {name}. `smol cache list` shows the names.")
        chosen[entry.name] = entry
    for entry in chosen.values():
        with locked(entry.path, reporter), suppress(FileNotFoundError):
            shutil.rmtree(entry.path)
    return list(chosen.values())


def model_folder(source: str) -> Path:
    """The entry for a hub id or a path, named so that a person can tell which it is."""
    path = sibling_parts(Path(source))[0]
    identity, label = (source, path.name) if is_hub_id(source) else (str(path.resolve()), path.absolute().name)
    label = re.sub(r"[^A-Za-z0-9_.]+", "-", label.removesuffix(".gguf"))[:60].strip("-.") or "model"
    return cache_dir() / "models" / f"{label}-{hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]}"


@contextmanager
def locked(folder: Path, reporter: Reporter) -> Iterator[None]:
    """Hold an entry against other processes. The system frees the lock of one that is killed."""
    lock = _lock(folder)
    try:
        lock.acquire(blocking=False)
    except TimeoutError:
        with reporter.task("Waiting for another smol that is preparing the same files"):
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def remove_abandoned_models() -> None:
    """Delete what killed runs left half-written. An entry whose lock is free has no writer."""
    for folder in {partial.parent for partial in cache_dir().glob("models/*/*.partial")}:
        with suppress(TimeoutError), _lock(folder).acquire(blocking=False):
            remove_partials(folder)


def remove_partials(folder: Path) -> None:
    """Delete a locked entry's unfinished files, and the entry too if it has no others."""
    for partial in folder.glob("*.partial"):
        partial.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def _lock(folder: Path) -> "FileLock":
    from filelock import FileLock  # It imports asyncio, which a cache hit should not pay for.

    # Outside the entry, which may be deleted while others wait for it.
    locks = cache_dir() / "locks"
    try:
        locks.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SmolError(
            f"Could not write {locks}: {error.strerror}. Set SMOL_HOME to a folder that you can write to."
        ) from error
    return FileLock(locks / f"{folder.name}.lock")


def _size_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # Another run may be renaming it.
            total += 0 if path.is_dir() else path.stat().st_size
    return total
