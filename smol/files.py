"""Where smol keeps things, and how it writes a file so that no half of one is ever seen."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from smol.errors import SmolError


def cache_dir() -> Path:
    """Holds what can be made again: converted and packed models, and executors."""
    home = os.environ.get("SMOL_HOME")
    return Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("smol")


def data_dir() -> Path:
    """Holds what cannot be made again: the scoreboard."""
    home = os.environ.get("SMOL_HOME")
    return Path(home).expanduser() if home else platformdirs.user_data_path("smol")


def check_output(path: Path, *, force: bool, size_bytes: int = 0) -> None:
    """Refuse, before long work, an output that exists or cannot fit."""
    if path.is_dir():
        raise SmolError(f"{path} is a folder. Give the output a file name, such as {path / 'model.gguf'}.")
    if path.exists() and not force:
        raise SmolError(f"{path} already exists. Choose another name, or pass --force to replace it.")
    if path.exists() and not path.is_file():
        raise SmolError(f"{path} is not an ordinary file, so it cannot be replaced. Choose another name.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    free_bytes = shutil.disk_usage(folder).free
    if size_bytes > free_bytes:
        raise SmolError(
            f"{path} needs {size_bytes / 1e6:,.0f} MB, but its disk has {free_bytes / 1e6:,.0f} MB free. "
            "Free some space (see `smol cache list`), or write to another disk."
        )


@contextmanager
def write_atomically(path: Path, *, force: bool, size_bytes: int = 0) -> Iterator[BinaryIO]:
    """Write under a temporary name, sync, then rename. On any failure the output is untouched."""
    partial = path.with_name(f".{path.name[:100]}.{os.getpid()}.partial")
    try:
        check_output(path, force=force, size_bytes=size_bytes)
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        check_output(path, force=force)  # Someone else may have taken the name meanwhile.
        partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some space (see `smol cache list`), or write to another disk."
        else:
            remedy = "Choose a folder that you can write to."
        raise SmolError(f"Could not write {path}: {error.strerror or error}. {remedy}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
