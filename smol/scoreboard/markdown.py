"""Panels as Markdown tables."""

import re
from collections.abc import Iterable, Iterator, Sequence

from smol.scoreboard.columns import FRONT_NOTE, columns_of
from smol.scoreboard.names import describe_run, plain
from smol.scoreboard.panels import Panel

# Also what GitHub makes into mathematics, links, mentions and emoji. An underscore within a word means nothing.
_SPECIAL = re.compile(r"[\\`*\[\]<>|$&~#!@]|:(?! )|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;", "\\": "&#92;"}


def as_markdown(panels: Sequence[Panel]) -> str:
    if not panels:
        return "The scoreboard has no records.\n"
    key = f"★ marks {FRONT_NOTE}. Speeds are in tokens a second.\n"
    return "\n".join([key, *("\n".join(_section(panel)) + "\n" for panel in panels)])


def _section(panel: Panel) -> Iterator[str]:
    columns, front = columns_of(panel), {point.index for point in panel.front}
    yield f"## {_escape(panel.title)}\n\n{_escape(panel.subtitle)}\n"
    yield _row(["front", "model", "run", *(column.heading for column in columns)])
    yield _row([":-:", "---", "---", *["--:"] * len(columns)])
    for index, record in enumerate(panel.records):
        names = _escape(plain(record["model"])), _escape(describe_run(record))
        yield _row(["★" * (index in front), *names, *(column.cell(record) for column in columns)])


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escape(text: str) -> str:
    return _SPECIAL.sub(lambda found: _ENTITIES.get(found[0]) or "\\" + found[0], text)
