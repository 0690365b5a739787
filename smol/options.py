"""The choices that every way of running a model shares."""

from dataclasses import dataclass
from typing import Literal, get_args

from smol.errors import SmolError

Backend = Literal["auto", "native", "numba"]
KvType = Literal["f16", "q8"]


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    backend: Backend = "auto"
    threads: int | None = None  # None: chosen for this machine.
    context: int | None = None  # In tokens. None: chosen for the model and the work.
    kv: KvType = "f16"

    def __post_init__(self) -> None:
        for name, value, choices in (("backend", self.backend, get_args(Backend)), ("kv", self.kv, get_args(KvType))):
            if value not in choices:
                raise SmolError(f"{name} cannot be {value!r}. Choose one of {', '.join(choices)}.")
        for name, count in (("threads", self.threads), ("context", self.context)):
            if count is not None and count < 1:
                raise SmolError(f"{name} cannot be {count}. Give 1 or more, or leave it to smol.")


DEFAULT_OPTIONS = RunOptions()
