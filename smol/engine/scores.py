"""From whole rows of logits to what a step asked for, in NumPy."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from smol.engine.executor import Scores, Step
from smol.formats.spec import Floats


def summarise(pieces: Iterable[Floats], step: Step, n_vocab: int) -> Scores:
    """`pieces` hold the step's scored rows in order, [some, n_vocab] each."""
    n, k, ids = step.n_scored, min(step.k, n_vocab), np.array(step.ids, np.intp)
    scores = Scores(
        top_ids=np.empty((n, k), np.int32),
        logits=np.empty((n, k or n_vocab), np.float32),
        id_logits=np.empty((n, len(ids)), np.float32),
        log_sum_exp=np.empty(n, np.float32),
    )
    for i, row in enumerate(chain.from_iterable(pieces)):
        if k:
            scores.top_ids[i] = _best_ids(row, k)
        scores.logits[i] = row[scores.top_ids[i]] if k else row
        scores.id_logits[i] = row[ids]
        scores.log_sum_exp[i] = _log_sum_exp(row, np.float32(step.temperature))
    return scores


def _best_ids(row: Floats, k: int) -> NDArray[np.intp]:
    candidates = np.flatnonzero(row >= np.partition(row, -k)[-k])
    return candidates[np.argsort(-row[candidates], kind="stable")[:k]]


def _log_sum_exp(row: Floats, temperature: np.float32) -> np.float32:
    best = row.max()
    with np.errstate(over="ignore", under="ignore"):
        return np.float32(best / temperature + np.log(np.exp((row - best) / temperature).sum()))
