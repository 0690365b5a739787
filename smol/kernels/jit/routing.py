"""The Route operation."""

import numpy as np

from smol.formats.spec import Floats
from smol.kernels.jit.compiler import helper, kernel
from smol.kernels.jit.rowwise import exp, sigmoid
from smol.program import Route, Scoring

_NO_MERIT = np.float32(-1e30)


def route(op: Route, out: Floats, logits: Floats, bias: Floats | None) -> None:
    scores = np.empty_like(logits)
    _score(scores, logits, op.scoring == Scoring.SIGMOID)
    # Logits are in the order of their scores, and tell apart those that round to the same.
    merits = logits if bias is None and op.n_groups == 1 else scores if bias is None else scores + bias
    if op.n_groups > 1:
        groups = merits.reshape(len(merits), op.n_groups, op.logits.width // op.n_groups)
        ranks = np.argsort(-np.sort(groups)[..., -2:].sum(axis=2), kind="stable").argsort()
        merits = np.where(ranks[..., None] < op.n_groups_used, groups, _NO_MERIT).reshape(merits.shape)
    _choose(out, scores, merits, bool(op.normalized))


@helper
def _softmax(scores: Floats, logits: Floats) -> None:
    top, total = logits[0], np.float32(0)
    for logit in logits:
        top = logit if logit > top else top
    for expert in range(len(logits)):
        scores[expert] = exp(logits[expert] - top)
        total += scores[expert]
    for expert in range(len(logits)):
        scores[expert] /= total


@kernel
def _score(scores: Floats, logits: Floats, is_sigmoid: bool) -> None:
    for t in range(len(logits)):
        if is_sigmoid:
            for expert in range(logits.shape[1]):
                scores[t, expert] = sigmoid(logits[t, expert])
        else:
            _softmax(scores[t], logits[t])


@kernel
def _choose(out: Floats, scores: Floats, merits: Floats, normalized: bool) -> None:
    k, n_experts = out.shape[1] // 2, scores.shape[1]
    for t in range(len(out)):
        taken = np.zeros(n_experts, np.bool_)
        total = np.float32(1e-30)  # Every score may have underflowed.
        for rank in range(k):
            best = -1
            for expert in range(n_experts):
                if not taken[expert] and (best < 0 or merits[t, expert] > merits[t, best]):
                    best = expert
            taken[best] = True
            out[t, rank], out[t, k + rank] = best, scores[t, best]
            total += scores[t, best]
        for rank in range(k if normalized else 0):
            out[t, k + rank] /= total
