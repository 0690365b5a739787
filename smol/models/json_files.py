"""Reading a checkpoint's small text files."""

import json
from pathlib import Path
from typing import Any

from smol.errors import SmolError
from smol.formats.container import not_weights

_AGAIN = "Download the checkpoint again."


def read_text(path: Path) -> str:
    """The file as UTF-8, without a BOM and with plain newlines."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError as error:
        raise SmolError(f"{path} is missing. Give the folder of a complete checkpoint.") from error
    except OSError as error:
        raise SmolError(f"Could not read {path}: {error.strerror}. Check the path and its permissions.") from error
    except UnicodeDecodeError as error:
        raise SmolError(f"{path} is not UTF-8 text. {_AGAIN}") from error


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        fault = not_weights(text[:64].encode()) or f"not valid JSON ({error})"
        raise SmolError(f"{path} is {fault}. {_AGAIN}") from error
    if not isinstance(value, dict):
        raise SmolError(f"{path} does not hold a JSON object. {_AGAIN}")
    return value
