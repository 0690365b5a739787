"""Writing a scoreboard as Markdown, SVG or HTML."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from smol.errors import SmolError
from smol.files import check_output, write_atomically
from smol.scoreboard.board import holds_records
from smol.scoreboard.panels import Panel

Form = Literal["markdown", "svg", "html"]


def render(form: Form, panels: Sequence[Panel]) -> str:
    if form == "markdown":
        from smol.scoreboard.markdown import as_markdown

        return as_markdown(panels)
    if form == "svg":
        from smol.scoreboard.chart import as_svg

        return as_svg(panels)
    from smol.scoreboard.page import as_html

    return as_html(panels)


def check_outputs(outputs: Sequence[Path], boards: Iterable[Path]) -> None:
    """An earlier rendering is replaced, but never a board or a model."""
    places, board_places = [path.resolve() for path in outputs], {board.resolve() for board in boards}
    for path, place in zip(outputs, places, strict=True):
        if places.count(place) > 1:
            raise SmolError(f"{path} is given for two forms. Give each a file of its own.")
        if path.is_dir():
            raise SmolError(f"{path} is a folder. Give a file's name.")
        check_output(path, force=True)
        if place in board_places or (path.exists() and holds_records(path)):
            raise SmolError(f"{path} is a scoreboard, and its records would be lost. Choose another name.")
        if path.exists() and _is_model(path):
            raise SmolError(f"{path} is a model, and would be lost. Choose another name.")


def save(path: Path, content: str) -> None:
    with write_atomically(path.resolve() if path.is_symlink() else path, force=True) as file:
        file.write(content.encode())


def _is_model(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
