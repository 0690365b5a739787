"""Telling a hub id from a path. The download is in `download`, as this module must be quick to import."""

import os
import re

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json", ".pt", ".pth")


def is_hub_id(source: str) -> bool:
    """Whether `source` is an `owner/name` to look up. A path that exists never is, and nor is a file's name."""
    named_like_one = _HUB_ID.fullmatch(source) and not source.lower().endswith(_FILE_SUFFIXES)
    return bool(named_like_one) and not os.path.lexists(source)
