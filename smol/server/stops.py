"""Cutting a text at the first stop string, while it comes piece by piece."""

import re
from collections.abc import Sequence


class StopFilter:
    """What it lets through is the same however the text is split."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.has_stopped = False
        self._stops = tuple(stops)
        self._starts = re.compile("|".join({re.escape(stop[0]) for stop in stops}) or "(?!)")
        self._held = ""  # It may turn out to begin a stop string.

    def push(self, piece: str) -> str:
        return self._release(self._held + piece, may_go_on=True) if self._stops else piece

    def flush(self) -> str:
        return self._release(self._held, may_go_on=False)

    def _release(self, text: str, *, may_go_on: bool) -> str:
        self._held = ""
        for start in self._starts.finditer(text):
            rest = text[start.start() :]
            if rest.startswith(self._stops):
                self.has_stopped = True
                return text[: start.start()]
            if may_go_on and any(stop.startswith(rest) for stop in self._stops):
                self._held = rest
                return text[: start.start()]
        return text
