"""What every executor offers: steps over a program, on a KV cache of numbered slots."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smol.program import Program


@dataclass(frozen=True)
class Step:
    """Tokens to run, and what to report of their logits.

    Token i goes into slot `start + i`, and all later slots are forgotten. It follows the token in slot
    `parents[i]` (an earlier slot, or -1 for none), and its position is one more than that token's.
    Without `parents`, each token follows the slot before it.
    """

    tokens: Sequence[int]
    start: int
    parents: Sequence[int] | None = None
    n_scored: int = 1  # How many of the last tokens get logits.
    k: int = 1  # How many of the best logits to return. 0 returns whole rows.
    ids: Sequence[int] = ()  # Tokens whose logits are wanted in any case.
    temperature: float = 1.0  # Above 0. Affects `log_sum_exp` alone.


@dataclass(frozen=True)
class Scores:
    """One row for each scored token."""

    top_ids: NDArray[np.int32]  # [n, min(k, n_vocab)], best first, ties to the lowest id.
    logits: NDArray[np.float32]  # Those of `top_ids`; or [n, n_vocab] by id when k is 0.
    id_logits: NDArray[np.float32]  # [n, len(ids)]
    log_sum_exp: NDArray[np.float32]  # [n], of the whole row / temperature.


class Executor(ABC):
    """A loaded program. Failures, a logit that is not finite among them, raise SmolError."""

    backend: str
    isa: str
    threads: int
    program: Program

    @abstractmethod
    def step(self, step: Step) -> Scores: ...

    @abstractmethod
    def keep(self, slot: int) -> None:
        """Make the path that ends in `slot` the whole context: each token moves to the slot of its position."""

    @abstractmethod
    def greedy(self, token: int, start: int, n: int, stop: Sequence[int] = ()) -> list[int]:
        """Run `token` in slot `start`, then each best token in turn: `n` new tokens, or up to one in `stop`.

        The last token returned has not been run.
        """

    @abstractmethod
    def peak_ram_bytes(self) -> int:
        """The most memory that the executor's process has held, as the system reports it."""

    @abstractmethod
    def close(self) -> None:
        """Free everything. Safe to call twice."""
