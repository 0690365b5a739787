"""Reading a user's text the same way, whichever editor or system saved it."""

import codecs
from pathlib import Path
from typing import BinaryIO

from smol.errors import SmolError

MAX_PROMPT_BYTES = 16_000_000  # About four million tokens.

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, *, is_prompt: bool = False) -> str:
    try:
        with path.open("rb") as file:
            return read_prompt(file, str(path)) if is_prompt else decode_text(file.read(), str(path))
    except OSError as error:
        raise SmolError(f"Could not read {path}: {error.strerror}. Check the path.") from error


def read_prompt(stream: BinaryIO, name: str) -> str:
    data = stream.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise SmolError(f"{name} is over a prompt's limit of {MAX_PROMPT_BYTES // 10**6} MB. Give a part of it.")
    return decode_text(data, name)


def decode_text(data: bytes, name: str) -> str:
    """Without a byte order mark, carriage returns before newlines, or the last newline, which llama.cpp drops too."""
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        raise SmolError(f"{name} is not UTF-8 or UTF-16 text, at byte {error.start:,}. Save it as UTF-8.") from error
    if "\0" in text:
        raise SmolError(f"{name} holds zero bytes, so it is not text. Give a text file, saved as UTF-8.")
    return text.replace("\r\n", "\n").removesuffix("\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows itself by the zero half of each ASCII character.
    even, odd = data[0:1024:2].count(0), data[1:1024:2].count(0)
    if abs(even - odd) > min(len(data), 1024) // 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"
