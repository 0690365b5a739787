"""Telling what kind of source a name is. The download is in `download`, as this module must be quick to import."""

import os
import re
from pathlib import Path

from smol.errors import SmolError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_PAGE = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json", ".pt", ".pth")


def is_hub_id(source: str) -> bool:
    """Whether `source` is an `owner/name` to look up. A path that exists never is, and nor is a file's name."""
    named_like_one = _HUB_ID.fullmatch(source) and not source.lower().endswith(_FILE_SUFFIXES)
    return bool(named_like_one) and not os.path.lexists(source)


def local_source(source: str | Path) -> Path:
    """The folder or GGUF file that `source` names."""
    path = Path(source)
    if not os.path.lexists(path):
        if page := _HUB_PAGE.match(str(source)):
            raise SmolError(f"{source} is a web address. Give the hub id, {page[1]}, or download its GGUF file.")
        raise SmolError(f"{source} does not exist. Give a GGUF file, a checkpoint's folder or a hub id (owner/name).")
    if path.suffix in (".safetensors", ".json") and not path.is_dir():
        raise SmolError(f"{source} is only one file of a checkpoint. Give its folder, {path.parent}.")
    return path
