"""A checkpoint's config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smol.errors import SmolError
from smol.models.settings import MAX_COUNT, MAX_HEAD_DIM, MAX_LAYERS


@dataclass(frozen=True)
class CheckpointConfig:
    """Typed lookups. A key is required unless a default is given, and null counts as absent."""

    path: Path
    values: dict[str, Any]

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def count(self, key: str, default: int | None = None, limit: int = MAX_COUNT, *, least: int = 1) -> int:
        wanted = f"a whole number from {least} to {limit:,}"
        value: int = self._lookup(key, (int,), wanted, default)
        if not least <= value <= limit:
            raise self.fault(key, f"is {value}, not {wanted}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._lookup(key, (int, float), "a number", default)
        if not 1e-37 < value < 1e38:
            raise self.fault(key, f"is {value}, not a positive 32-bit number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._lookup(key, (bool,), "true or false", default))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._lookup(key, (str,), "text", default))

    def section(self, key: str) -> dict[str, Any]:
        return dict(self._lookup(key, (dict,), "an object", {}))

    def items(self, key: str) -> list[Any]:
        return list(self._lookup(key, (list,), "a list", []))

    @property
    def n_layers(self) -> int:
        return self.count("num_hidden_layers", limit=MAX_LAYERS)

    @property
    def head_dim(self) -> int:
        return self.count("head_dim", self.count("hidden_size") // self.count("num_attention_heads"), MAX_HEAD_DIM)

    def layers_of_type(self, kind: str, default: tuple[bool, ...]) -> tuple[bool, ...]:
        """By `layer_types`, in which all others must have full attention."""
        if not self.has("layer_types"):
            return default
        if len(kinds := self.items("layer_types")) != self.n_layers:
            raise self.fault("layer_types", f"has {len(kinds)} entries for {self.n_layers} layers")
        for found in kinds:
            if found not in (kind, "full_attention"):
                raise self.lacking(f"the layer type {found!r:.60}")
        return tuple(found == kind for found in kinds)

    def lacking(self, feature: str) -> SmolError:
        return SmolError(f"{self.path} asks for {feature}, which smol lacks. Use a model without it.")

    def fault(self, key: str, fault: str) -> SmolError:
        return SmolError(f"In {self.path}, {key} {fault}. Correct it, or download the model again.")

    def _lookup(self, key: str, kinds: tuple[type, ...], wanted: str, default: object) -> Any:
        value = self.values.get(key)
        if value is None and default is not None:
            return default
        if type(value) not in kinds:
            raise self.fault(key, "is missing" if value is None else f"is not {wanted}")
        return value
