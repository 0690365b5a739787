"""Write docs/reference.md from the program's own help: `python -m scripts.reference`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main

from smol.commands.app import app

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
_OPENING = """\
# Command reference

Each command's `--help`, as `python -m scripts.reference` writes it. [Commands](commands.md) has the JSON keys, the exit
statuses and the environment.
"""


def render() -> str:
    return "\n".join([_OPENING, *_sections(typer.main.get_command(app), "smol", None)])


def _sections(command: Any, name: str, parent: Any) -> Iterator[str]:
    context = command.context_class(command, parent, name, terminal_width=110, **command.context_settings)
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    for child_name, child in getattr(command, "commands", {}).items():
        yield from _sections(child, child_name, context)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
