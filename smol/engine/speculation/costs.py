"""How long the model takes to verify a tree of each size, on this device, as it has been measured so far."""

import numpy as np

from smol.devices.profile import FlashSpeeds
from smol.engine import footprint, planner
from smol.engine.executor import Traffic
from smol.engine.forecast import forecast
from smol.engine.speculation.belief import Belief
from smol.engine.speculation.timing import Timing
from smol.engine.speculation.tree import Chances
from smol.formats.spec import ceil_div
from smol.program import Program, dense_units, expert_layers, most_tree_slots

MAX_NODES = 256

# Tokens of one tree choose alike, so n of them meet as many experts as n to this power of strangers would.
_EXPERT_SPREAD = 0.85
_TIMING_ERROR = 0.1


class PassCosts:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.work = Timing()  # Of the arithmetic, and of the link.
        self._read_bytes = self._read_seconds = 0.0
        self._sizes = np.arange(1.0, min(MAX_NODES, program.batch, most_tree_slots(program)) + 1)
        # A pass takes the p-norm of its reading and its work. Experts are read only when their router has run.
        prior = {1.0: 2, 1.5: 2, 2.0: 1} if expert_layers(program) else {1.0: 0.1, 2.0: 0.5, 3.0: 1, 5.0: 2, 9.0: 1}
        self._overlap = Belief(prior, half_life=8)
        self._slot_bytes = footprint.kv_bytes_per_token(program) + 4 * program.scratch_width
        self._slot_bytes += footprint.log_bytes_per_token(program)
        self.piece_bytes = float(np.mean([program.units[unit].size_bytes for unit in dense_units(program)]))
        self._bytes_by_context: dict[int, Chances] = {}

    def seconds(self, n_slots: int) -> Chances:
        """For a tree of 1, 2... nodes, after so many tokens."""
        work = self.work.fixed_seconds + self._sizes * self.work.token_seconds
        return _overlapped(self.read_seconds(n_slots), work, self._overlap.mean[0, 0, 0])

    def read_seconds(self, n_slots: int) -> Chances:
        if not self._read_bytes:
            return np.zeros_like(self._sizes)
        n_slots = min(self._program.context, n_slots // 32 * 32 + 16)
        if n_slots not in self._bytes_by_context:
            self._bytes_by_context = {n_slots: self._bytes(n_slots)}
        return self._bytes_by_context[n_slots] * (self._read_seconds / self._read_bytes)

    def ring_seconds(self) -> float:
        """How long the flash goes on reading while a pass is paused."""
        if not (paging := self._program.paging) or not self._read_bytes:
            return 0.0
        return (paging.ring_slots - 1) * self.piece_bytes * self._read_seconds / self._read_bytes

    def learn(self, n_tokens: int, n_passes: int, seconds: float, traffic: Traffic, draft_seconds: float = 0) -> None:
        """From so many passes, with `n_tokens` between them, and with so much drafting in their pauses."""
        work_seconds = max(0.0, seconds - traffic.waited_seconds - draft_seconds)
        self.work.learn(ceil_div(n_tokens, n_passes), work_seconds / n_passes)
        self.learn_flash(traffic.bytes_read, traffic.busy_seconds)
        if traffic.busy_seconds:
            errors = np.log(_overlapped(traffic.busy_seconds, work_seconds, self._overlap.values[0]) / seconds)
            self._overlap.learn(np.exp(-0.5 * (errors / _TIMING_ERROR) ** 2), 0)

    def learn_flash(self, n_bytes: float, seconds: float) -> None:
        if n_bytes:
            self._read_bytes = 0.7 * self._read_bytes + n_bytes
            self._read_seconds = 0.7 * self._read_seconds + seconds

    def _bytes(self, n_slots: int) -> Chances:
        program = self._program
        one = forecast(program, 1, n_slots, FlashSpeeds.one_at_a_time(1), 1).flash_bytes_per_token
        units = [*dense_units(program), *(op.gate.unit for op in expert_layers(program) for _ in range(op.n_experts))]
        cells, used = planner.live_cells(program, n_slots), set(units)
        unheld = sum(program.units[u].size_bytes for u in units)
        unheld -= sum(program.units[u].size_bytes for u in cells if u in used)
        most = max(1, one, unheld)
        # A node's slot and buffers are borrowed from the cells.
        return np.asarray(most * (1 - (1 - one / most) ** self._sizes**_EXPERT_SPREAD) + self._slot_bytes * self._sizes)


def _overlapped(reading: Chances | float, work: Chances | float, power: Chances | float) -> Chances:
    return np.asarray((reading**power + work**power) ** (1 / power))
