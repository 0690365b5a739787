"""A JSON object whose fields are taken one by one, so that none can be overlooked. A null counts as absent."""

import json
import sys
from collections.abc import Mapping, Sequence

from smol.server.errors import ApiError, shortened


class Fields:
    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise invalid(path, "a JSON object") if path else ApiError(400, "The body must be one JSON object.")
        self._left: dict[str, object] = {name: item for name, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""

    def param(self, name: str) -> str:
        return self._prefix + name

    def take(self, name: str) -> object:
        return self._left.pop(name, None)

    def skip(self, *names: str) -> None:
        """These cannot change a reply, whatever they hold."""
        for name in names:
            self.take(name)

    def flag(self, name: str) -> bool | None:
        if (value := self.take(name)) is None or isinstance(value, bool):
            return value
        raise invalid(self.param(name), "true or false")

    def number(self, name: str) -> float | None:
        if (value := self.take(name)) is None:
            return None
        if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max:
            return value
        raise invalid(self.param(name), "a finite number")

    def integer(self, name: str) -> int | None:
        if (value := self.number(name)) is not None and value % 1:
            raise invalid(self.param(name), "a whole number")
        return None if value is None else int(value)

    def text(self, name: str) -> str | None:
        return None if (value := self.take(name)) is None else checked_text(value, self.param(name))

    def nested(self, name: str) -> "Fields":
        return Fields({} if (value := self.take(name)) is None else value, self.param(name))

    def refuse_the_rest(self, harmless: Mapping[str, Sequence[object]] | None = None) -> None:
        """Unless a field has a value in `harmless`, which asks for just what smol does anyway."""
        for name, value in self._left.items():
            allowed = (harmless or {}).get(name, ())
            if any(value == one and isinstance(value, bool) == isinstance(one, bool) for one in allowed):
                continue
            param = self.param(shortened(name))
            remedy = f"Give {' or '.join(map(json.dumps, allowed))}, or leave it out." if allowed else "Leave it out."
            what, code = ("this value of ", "unsupported_value") if allowed else ("", "unsupported_parameter")
            raise ApiError(400, f"smol does not support {what}`{param}`. {remedy}", param=param, code=code)


def checked_text(value: object, param: str) -> str:
    if not isinstance(value, str):
        raise invalid(param, "a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise invalid(param, "valid Unicode, but it holds half of a surrogate pair") from None
    return value


def invalid(param: str, wanted: str) -> ApiError:
    return ApiError(400, f"`{param}` must be {wanted}.", param=param, code="invalid_value")
