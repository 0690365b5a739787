"""Reading a user's text the same way, whichever editor or system saved it."""

import codecs
from pathlib import Path

from smol.errors import SmolError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise SmolError(f"Could not read {path}: {error.strerror}. Check the path.") from error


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
