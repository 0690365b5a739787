"""From any source to a packed file that a target can run, converting and repacking only once.

A model's cache entry holds `STAMP.TARGET.gguf`. The stamp changes with the source and with smol, so a stale
file is never found. A hit takes no lock and no network.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from smol.cache import model_folder, remove_abandoned_models, remove_partials
from smol.devices.local import local_target
from smol.errors import SmolError
from smol.files import locked
from smol.formats.model_file import FORMAT_VERSION, ModelFile
from smol.formats.registry import FORMATS
from smol.formats.repack import is_packed_for, repack
from smol.formats.split_files import sibling_parts
from smol.models.hub import hub_gguf, is_hub_id, local_source
from smol.models.registry import build_program
from smol.models.tokenizer import Tokenizer
from smol.quant.types import DEFAULT_TYPE, format_name
from smol.reporter import Reporter
from smol.version import VERSION

if TYPE_CHECKING:
    from smol.models.outline import Outline


def outline_model(source: str, reporter: Reporter, target: str, root: Path | None = None) -> "Outline":
    """What `packed_model` would give, without the weights."""
    from smol.models.outline import outline_checkpoint, outline_file

    if file := open_source(source) or _find(source, model_folder(source, root), target):
        return outline_file(file, target)
    if remote := hub_gguf(source, reporter):
        return outline_file(remote.preview(), target)
    folder = Path(source)
    if is_hub_id(source):
        from smol.models.download import download_config

        folder = download_config(source, reporter)
    return outline_checkpoint(folder, FORMATS[format_name(DEFAULT_TYPE)], target)


def packed_model(
    source: str,
    reporter: Reporter,
    before_making: Callable[[], None] = lambda: None,
    target: str | None = None,
    root: Path | None = None,
) -> ModelFile:
    """For this machine and in the cache, unless `target` or `root` says otherwise."""
    target, folder = target or local_target(), model_folder(source, root)
    if packed := _find(source, folder, target):
        return packed
    stamp = _stamp(source)  # Before reading, so that a change made meanwhile is noticed next time.
    given = open_source(source)
    if given and is_packed_for(given, target):
        return given
    before_making()
    remove_abandoned_models()
    with locked(folder.name, reporter):
        try:
            return _find(source, folder, target) or _make(source, given, stamp, folder, target, reporter)
        finally:
            remove_partials(folder)


def _find(source: str, folder: Path, target: str) -> ModelFile | None:
    for path in folder.glob(_stamp(source) + ".*.gguf"):
        with suppress(SmolError):  # A damaged file is made again.
            model = ModelFile(path)
            if is_packed_for(model, target):
                return model
    return None


def open_source(source: str) -> ModelFile | None:
    """The source as a GGUF file, or None if it must be downloaded or converted."""
    if is_hub_id(source):
        return None
    path = local_source(source)
    return None if path.is_dir() else ModelFile(path)


def _make(source: str, given: ModelFile | None, stamp: str, folder: Path, target: str, reporter: Reporter) -> ModelFile:
    if remote := hub_gguf(source, reporter):
        _check_runnable(remote.preview())
        given = ModelFile(remote.download())
    elif given is None:
        from smol.quant.convert import convert

        converted = folder / "converted.partial"  # The packed file holds the same weights, so this one is not kept.
        convert(source, converted, force=True, reporter=reporter)
        given = ModelFile(converted)
    _check_runnable(given)
    if not Path(source).exists():
        stamp = _stamp(source).replace("*", "unknown")  # The download has told which revision this is.
    for old in folder.glob("*.gguf"):
        if not old.name.startswith(stamp):
            old.unlink()
    path = folder / f"{stamp}.{target}.gguf"
    repack(given, path, target, force=True, reporter=reporter)
    return ModelFile(path)


def _check_runnable(model: ModelFile) -> None:
    """Refuse a model that cannot run before the long work."""
    build_program(model, context=1)
    Tokenizer(model.metadata)


def _stamp(source: str) -> str:
    """A glob pattern for the source as it is now. It has a `*` where a hub model's revision is not known here."""
    path = Path(source)
    if path.exists():
        # The change time catches a copy that keeps the size and the modification time.
        stats = ((file.resolve().name, file.stat()) for file in _source_files(path))
        state = _digest([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats])
    else:
        revision = _downloaded_revision(source.partition(":")[0])
        state = _digest(revision) if revision else "*"
    return f"{_digest((VERSION, FORMAT_VERSION, DEFAULT_TYPE))}-{state}"


def _source_files(path: Path) -> list[Path]:
    """A folder's files, the parts of a split model, or the one file."""
    if path.is_dir():
        return sorted(file for file in path.iterdir() if file.is_file())
    return sibling_parts(path)


def _downloaded_revision(hub_id: str) -> str | None:
    """Read from Hugging Face's documented cache layout: importing its library would double the time to a token."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    hub = Path(os.environ.get("HF_HUB_CACHE") or Path(home) / "hub").expanduser()
    try:
        return (hub / f"models--{hub_id.replace('/', '--')}" / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
