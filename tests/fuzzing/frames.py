"""Requests as the fuzzer holds them, and valid conversations."""

import struct
from dataclasses import dataclass

from smol.devices.link import Request, encode_text
from smol.engine.executor import Step
from smol.engine.protocol import encode_model, encode_open_pass, encode_step, encode_wanted, ints
from smol.program import RmsNorm, States


@dataclass(frozen=True)
class Frame:
    kind: int
    payload: bytes = b""
    n_fixed: int = 0  # Leading bytes that no mutation may change, as they name a file.
    claimed_size: int | None = None
    is_awaited: bool = True  # If not, the next frame follows at once, as after a Ctrl-C.

    @property
    def size(self):
        return len(self.payload) if self.claimed_size is None else self.claimed_size

    def encode(self):
        """Never more than the header claims: the rest would be read as requests, which might name any file."""
        return struct.pack("<II", self.kind, self.size) + self.payload[: self.size]


SYNC = Frame(Request.SYNC, b"12345678")


def load(path, program, model=0):
    return Frame(Request.LOAD_MODEL, ints(model) + encode_model(path, program), 4 + len(encode_text(path)))


def step(program, *arguments, model=0, **options):
    return Frame(Request.STEP, ints(model) + encode_step(Step(*arguments, **options), program.n_vocab))


def open_pass(program, tree, model, rng):
    """A pass that stops anywhere, is looked into and thinned out. Returns the parents that are left too."""
    n, last = len(tree.tokens), len(program.ops) - 1
    stop = rng.choice((0, last, rng.randint(0, last)))
    may_pause = rng.random() < 0.3
    is_between = stop == 0 or (stop == last and not may_pause)  # Elsewhere, a router's choice may lie in a buffer.
    requests = [(Request.OPEN_PASS, encode_open_pass(tree)), (Request.ADVANCE, ints(stop, may_pause))]
    if is_between and any(isinstance(op, RmsNorm) for op in program.ops) and not isinstance(program.ops[-1], States):
        requests.append((Request.GLIMPSE, ints(2, 0, n - 1, 0, program.n_vocab - 1)))
    kept = sorted(rng.sample(range(n), rng.randint(1, n) if is_between else n))
    parents, x = [rng.randint(-1, tree.start + row - 1) for row in range(len(kept))], program.ops[-1].x
    requests.append((Request.THIN_OUT, ints(len(kept), *kept, *parents, 1, x.offset, x.width)))
    requests.append((Request.ADVANCE, ints(last, 0)))
    first, wanted = rng.randrange(len(kept)), Step((), 0, k=rng.choice((0, 3)), ids=[program.n_vocab - 1])
    requests.append((Request.SCORE_ROWS, ints(first, len(kept) - first) + encode_wanted(wanted, program.n_vocab)))
    return [Frame(kind, ints(model) + payload) for kind, payload in requests], parents


def requests_for(program, model, rng):
    """Chains, trees, a KEEP, decoding and fresh starts. The first step fills a batch, and so the scratch."""
    frames, depths = [], []

    def tokens(n):
        return [rng.choice((program.n_vocab - 1, rng.randrange(program.n_vocab))) for _ in range(n)]

    for turn in range(rng.randint(2, 6)):
        start = min(rng.choice((len(depths), len(depths), rng.randint(0, len(depths)))), program.context - 1)
        room, what = program.context - start, rng.choice(("chain", "tree", "open", "greedy")) if turn else "chain"
        n = min(room, rng.choice((1, 1, 2, 5, program.batch + 1, room)) if turn else program.batch)
        n, is_tree = min(n, program.batch) if what == "open" else n, what in ("tree", "open")
        parents = [rng.randint(-1, slot - 1) if is_tree else slot - 1 for slot in range(start, start + n)]
        del depths[start:]
        if what == "greedy":
            parents = parents[:4]
            frames.append(Frame(Request.GREEDY, ints(model, start, len(parents), *tokens(1), 1, program.n_vocab)))
        elif what == "open":
            opened, parents = open_pass(program, Step(tokens(n), start, parents, n_scored=n), model, rng)
            frames += opened
        else:
            wanted = {"n_scored": rng.choice((0, 1, n)), "k": rng.choice((0, 1, 5)), "ids": tokens(rng.randint(0, 2))}
            frames.append(step(program, tokens(n), start, parents, model=model, **wanted))
        for parent in parents:
            depths.append(depths[parent] + 1 if parent >= 0 else 1)
        if is_tree:
            frames.append(Frame(Request.KEEP, ints(model, slot := rng.randrange(len(depths)))))
            depths = list(range(1, depths[slot] + 1))
    if program.paging:
        frames += [Frame(Request.TRAFFIC, ints(model)), Frame(Request.USAGE, ints(model))]
    return frames
