"""What is learnt about a model, its draft and their device, from reply to reply."""

from collections import defaultdict
from collections.abc import Collection

from smol.engine.executor import Executor, Traffic
from smol.engine.forecast import bytes_per_token
from smol.engine.sampling import Sampler
from smol.engine.speculation.acceptance import Acceptance
from smol.engine.speculation.costs import PassCosts
from smol.engine.speculation.draft import Draft
from smol.engine.speculation.lens import find_checkpoints
from smol.engine.speculation.rounds import USUAL_STEP, Speculation
from smol.engine.speculation.timing import Timing
from smol.engine.speculation.tree_pass import Techniques

_FIRST_NODES = 96


class Speculator:
    """What is known about a model, its draft and their device."""

    def __init__(self, executor: Executor, draft: Executor | None) -> None:
        program = executor.program
        self.executor, self.techniques = executor, Techniques()
        self.costs, self.checkpoints = PassCosts(program), find_checkpoints(program.ops)
        self.acceptances: defaultdict[bool, Acceptance] = defaultdict(Acceptance)  # By whether choices are greedy.
        self.draft = Draft(draft, program.n_vocab) if draft else None
        self.most_nodes = _FIRST_NODES  # The costs of a tree far larger than any so far are not known.
        self._traffic = Traffic()
        self._draft_share = bytes_per_token(draft.program, 0) / bytes_per_token(program, 0) if draft else 0

    def begin(self, sampler: Sampler, stop_ids: Collection[int], n_prompt: int, end: int) -> "Speculation":
        self.new_traffic()
        return Speculation(self, sampler, stop_ids, n_prompt, end)

    def new_traffic(self) -> Traffic:
        """Since the last call."""
        before, self._traffic = self._traffic, self.executor.traffic()
        return self._traffic - before

    def estimate_draft(self) -> None:
        """From its size. That also gives a draft another chance, if one bad timing has kept it idle."""
        if self.draft and not self.draft.has_guessed:
            self.draft.timing = Timing()
            self.draft.timing.learn(USUAL_STEP, self._draft_share * self.costs.work.seconds(USUAL_STEP))
        elif self.draft:
            self.draft.has_guessed = False
