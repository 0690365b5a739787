"""Whatever has been asked of a recurrent model, a token's logits are those of its path, read afresh."""

import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from smol import program as op
from smol.devices.profile import FlashSpeeds
from smol.engine import footprint, planner
from smol.engine.executor import Step
from smol.engine.speculation.lens import find_checkpoints
from smol.errors import SmolError
from tests.hand_programs import all_logits, assert_same_bits
from tests.hybrid_programs import CONTEXT, N_VOCAB, hybrid_program
from tests.paged_models import paged

pytest_plugins = ["tests.executors"]

TEXT = np.random.default_rng(1).integers(N_VOCAB, size=CONTEXT).tolist()


@pytest.fixture
def hybrid(tmp_path, executor_kind):
    return hybrid_program(tmp_path, executor_kind.target)


def count_tokens_run(executor):
    """A list that grows by the length of each step that reaches the executor inside."""
    counts, step = [], executor._executor.step
    executor._executor.step = lambda s: (counts.append(len(s.tokens)), step(s))[1]
    return counts


class RandomUse:
    def __init__(self, executor, oracle, seed):
        self.executor, self.oracle, self.rng = executor, oracle, random.Random(seed)
        self.paths = []  # By slot.

    def fresh(self, path):
        return self.oracle.step(Step(path, 0, k=0, settled=len(path))).logits[0]

    def extend(self, tokens, parents):
        for token, parent in zip(tokens, parents, strict=True):
            self.paths.append([*(self.paths[parent] if parent >= 0 else ()), token])

    def check(self, rows):
        for row in {0, len(rows) - 1, self.rng.randrange(len(rows))}:
            assert_same_bits(rows[row], self.fresh(self.paths[row - len(rows)]))

    def tokens(self, n):
        return [self.rng.randrange(N_VOCAB) for _ in range(n)]

    def tree(self, start, lowest):
        n = self.rng.randint(1, 6)
        return Step(self.tokens(n), start, [self.rng.randint(lowest, start + i - 1) for i in range(n)], n_scored=n, k=0)

    def chain(self, start):
        tokens = self.tokens(self.rng.choice((1, 1, 2, 14, 30)))
        self.extend(tokens, range(start - 1, start - 1 + len(tokens)))
        self.check(all_logits(self.executor, tokens, start))

    def greedy(self, start):
        made = self.executor.greedy(7, start, 3)
        self.extend([7, *made[:-1]], range(start - 1, start + 2))
        assert made[-1] == self.fresh(self.paths[-1]).argmax()

    def trees(self, start):
        """The second may branch off the first, and both off the text's last few tokens."""
        lowest = max(-1, start - self.rng.choice((1, 1, 4)))
        for _ in range(2):
            step = self.tree(len(self.paths), lowest)
            self.extend(step.tokens, step.parents)
            self.check(self.executor.step(step).logits)
        if self.rng.random() < 0.3:
            self.greedy(len(self.paths))
        self.keep(lowest)

    def open_pass(self, start):
        ops, step = self.executor.program.ops, self.tree(start, start - 1)
        opened, checkpoint = self.executor.open_pass(step), self.rng.choice(find_checkpoints(ops))
        opened.advance(checkpoint.op)
        if self.rng.random() < 0.2:
            return
        slots = {start - 1: start - 1}
        for slot, parent in enumerate(step.parents, start):
            if slot == start or (parent in slots and self.rng.random() < 0.7):
                slots[slot] = start + len(slots) - 1
        kept = [slot - start for slot in slots if slot >= start]
        parents = [slots[step.parents[row]] for row in kept]
        opened.thin_out(kept, parents, checkpoint.live)
        opened.advance(len(ops) - 1)
        self.extend([step.tokens[row] for row in kept], parents)
        self.check(opened.score(0, len(kept), 0, ()).logits)
        self.keep(start)

    def keep(self, lowest):
        self.executor.keep(slot := self.rng.randrange(max(0, lowest), len(self.paths)))
        self.paths = [self.paths[slot][: n + 1] for n in range(len(self.paths[slot]))]

    def interrupted(self, start):
        """Ctrl-C arrives when the executor has done some of a step."""
        inner = self.executor._executor

        def step(whole):
            del inner.step
            inner.step(replace(whole, tokens=self.tokens(1), parents=None, n_scored=0, settled=whole.start + 1))
            raise KeyboardInterrupt

        inner.step = step
        with suppress(KeyboardInterrupt):
            self.executor.step(Step(self.tokens(5), start))
        if start and self.rng.random() < 0.3:
            self.keep(start - 2)

    def run(self, n_turns):
        for _ in range(n_turns):
            n = len(self.paths)
            start = self.rng.choice((n, n, n, max(0, n - 3), self.rng.randint(0, n))) if n < 110 else n // 5
            del self.paths[start:]
            self.rng.choice((self.chain, self.chain, self.greedy, self.trees, self.open_pass, self.interrupted))(start)


@pytest.mark.parametrize(("n_snapshots", "share", "threads"), [(0, None, 2), (3, None, 1), (1, 0.4, 3)])
def test_any_use_gives_the_bits_of_a_fresh_reading(hybrid, open_executor, executor_kind, n_snapshots, share, threads):
    file, program = hybrid
    used = replace(program, n_snapshots=n_snapshots, batch=7 + n_snapshots)
    executor = open_executor(file.path, paged(used, share) if share else used, threads)
    oracle = open_executor(file.path, replace(program, batch=160))
    RandomUse(executor, oracle, n_snapshots).run(25 if executor_kind.name == "numba" else 60)


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_a_window_follows_a_branch_across_segments(tmp_path, executor_kind, open_executor, kv_type):
    file, program = hybrid_program(tmp_path, executor_kind.target, is_recurrent=False, kv_type=kv_type)
    executor = open_executor(file.path, program, 2)
    expected = all_logits(executor, TEXT[:272])[240:]
    parents = [239, 239, *range(240, 302)]  # Two interleaved chains.
    assert_same_bits(all_logits(executor, np.repeat(TEXT[240:272], 2).tolist(), 240, parents)[1::2], expected)


def test_the_usual_rewinds_reread_little(hybrid, open_executor):
    file, program = hybrid
    executor = open_executor(file.path, replace(program, n_snapshots=1))
    counts = count_tokens_run(executor)
    executor.step(Step(TEXT[:200], 0))
    executor.greedy(1, 200, 30)
    executor.step(Step(TEXT[199:200], 199))  # The reply is made again.
    executor.greedy(1, 200, 30)
    executor.step(Step(TEXT[196:260], 196))  # The template has rewritten it.
    executor.greedy(1, 260, 30)
    executor.step(Step(TEXT[:5], 270))  # It overran a stop string.
    assert counts == [200, 12, 64 + 8, 5 + 22]


def test_a_tree_that_outgrows_the_log_is_refused_and_harms_nothing(hybrid, open_executor):
    executor = open_executor(hybrid[0].path, hybrid[1])
    expected = all_logits(executor, TEXT[:31])[30:]
    with pytest.raises(SmolError, match="tree of 20 tokens, not 21"):
        executor.step(Step(TEXT[:21], 30, [29] * 21))
    assert_same_bits(all_logits(executor, TEXT[30:31], 30), expected)


def test_the_experts_in_memory_are_reported(hybrid, open_executor):
    file, program = hybrid
    assert open_executor(file.path, program).cached_experts() == [[True] * 8]
    program = paged(program, 2)
    group = op.expert_layers(program)[0].gate.unit
    executor = open_executor(file.path, replace(program, paging=replace(program.paging, cells=(group,) * 3)))
    executor.step(Step(TEXT[:40], 0))
    (held,) = executor.cached_experts()
    assert (len(held), sum(held)) == (8, 3)
    assert all(executor.usage()[group + expert] for expert in np.flatnonzero(held))


def test_a_plan_holds_the_state_and_takes_snapshots_only_where_there_is_room(tmp_path):
    _, program = hybrid_program(tmp_path, "scalar")
    least = planner.min_ram_bytes(program, 2)
    plans = [
        planner.fit(program, planner.Budget(ram_bytes, 2), lambda: FlashSpeeds.one_at_a_time(1e8))
        for ram_bytes in (least, 2 * least)
    ]
    assert plans[0].n_snapshots < plans[1].n_snapshots and plans[0].log_slots < plans[1].log_slots
    assert footprint.resident_bytes(plans[1], 2) <= 2 * least
    assert footprint.state_bytes(program) == 4 * (3 * 292 + 4 * 40 * 64 + 2 * 24)
