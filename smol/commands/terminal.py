"""Results to stdout, everything else to stderr. No text from a model or a file can control the terminal."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from smol.errors import SmolError

_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_ESCAPES_IN_PROSE = {code: text for code, text in _ESCAPES.items() if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """On one line, with control characters spelt out."""
    return text.translate(_ESCAPES)


def write(text: str) -> None:
    """To stdout, at once. A pipe or a file gets the text exactly."""
    if sys.stdout is None:
        return
    try:
        sys.stdout.write(text.translate(_ESCAPES_IN_PROSE) if sys.stdout.isatty() else text)
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python tries again at exit, noisily.
        if isinstance(error, BrokenPipeError):
            sys.exit(0)  # As with `| head`: the reader has all that it wants.
        raise SmolError(f"Could not write the result: {error.strerror}. Send it somewhere else.") from error


def tell(text: str) -> None:
    """A line on stderr. Losing one is no reason to stop."""
    if sys.stderr is not None:
        with suppress(OSError):
            print(text.translate(_ESCAPES_IN_PROSE), file=sys.stderr, flush=True)


def write_json(result: Mapping[str, object]) -> None:
    import json

    write(json.dumps(result, default=os.fspath) + "\n")


def write_fields(fields: Mapping[str, str]) -> None:
    width = max(map(len, fields))
    write("".join(f"{label:<{width}}  {printable(value)}\n" for label, value in fields.items()))


def write_table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, n_text_columns: int) -> None:
    """Columns of text come first, then columns of figures."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < n_text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    on_terminal = sys.stdout is not None and sys.stdout.isatty()
    console = Console(color_system=None, width=None if on_terminal else 10_000)  # Scripts get a row on one line.
    with console.capture() as capture:
        console.print(table)
    write("".join(line.rstrip() + "\n" for line in capture.get().splitlines()))


def megabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.{1 if size_bytes < 1e7 else 0}f} MB"
