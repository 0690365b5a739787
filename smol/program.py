"""Programs: a model as a flat list of operations on named buffers and byte ranges of a packed file.

This is the one vocabulary that architectures and executors share. An executor runs the operations in
order on a batch of tokens. Each buffer holds one float32 row for each token.
"""

from dataclasses import dataclass
from typing import Literal

KvType = Literal["f16", "q8"]


@dataclass(frozen=True)
class Unit:
    """A page-aligned byte range of the packed file that is read as a whole."""

    offset_bytes: int
    size_bytes: int


@dataclass(frozen=True)
class Weight:
    """A matrix in the interleaved layout, or a plain float32 vector (`rows` is then 1)."""

    unit: int
    offset_bytes: int  # From the start of the unit.
    type_id: int  # GGUF's.
    rows: int
    cols: int


@dataclass(frozen=True)
class Buffer:
    """Token t's row is the `width` floats at `scratch[offset * batch + t * width]`.

    Buffers that are never live together may overlap.
    """

    name: str
    offset: int
    width: int


@dataclass(frozen=True)
class Embed:
    """out = table[token] * scale"""

    out: Buffer
    table: Weight
    scale: float


@dataclass(frozen=True)
class RmsNorm:
    """out = x / sqrt(mean(x^2) + eps) * gain"""

    out: Buffer
    x: Buffer
    gain: Weight
    eps: float


@dataclass(frozen=True)
class MatMul:
    """outs[i] = weights[i] @ x, for one to three matrices that share their input."""

    outs: tuple[Buffer, ...]
    x: Buffer
    weights: tuple[Weight, ...]


@dataclass(frozen=True)
class MatMulAdd:
    """out += scale * (weight @ x)"""

    out: Buffer
    x: Buffer
    weight: Weight
    scale: float


@dataclass(frozen=True)
class GatedMatMul:
    """out = silu(gate @ x) * (up @ x)"""

    out: Buffer
    x: Buffer
    gate: Weight
    up: Weight


@dataclass(frozen=True)
class AddBias:
    """out += scale * bias"""

    out: Buffer
    bias: Weight
    scale: float


@dataclass(frozen=True)
class RopeAngles:
    """out[2i], out[2i + 1] = cos, sin of the float32 product position * frequencies[i]"""

    out: Buffer
    frequencies: tuple[float, ...]


@dataclass(frozen=True)
class Rope:
    """Rotate the pairs (2i, 2i + 1) at the start of each head of x, in place, by `angles`."""

    x: Buffer
    angles: Buffer
    head_dim: int


@dataclass(frozen=True)
class Attention:
    """Store k and v in KV cache number `cache`, then let each token attend to itself and its ancestors.

    Query head h reads KV head h // (q.width // k.width). Scores are multiplied by `scale`. A q8 cache
    holds int8 values with one float32 scale (the largest magnitude / 127) for each head of each token.
    """

    out: Buffer
    q: Buffer
    k: Buffer
    v: Buffer
    cache: int
    head_dim: int
    scale: float


@dataclass(frozen=True)
class Route:
    """Choose k = out.width / 2 experts by falling logit, ties to the lowest id.

    out[:k] = their ids, out[k:] = the softmax of their logits.
    """

    out: Buffer
    logits: Buffer


@dataclass(frozen=True)
class Experts:
    """out += scale * sum, in router order, of share * (down @ (silu(gate @ x) * (up @ x)))

    The weights are expert 0's. Expert e's lie at the same offsets of the unit e places later.
    `hidden` (k * gate.rows wide) and `results` (k * down.rows wide) are scratch.
    """

    out: Buffer
    x: Buffer
    route: Buffer
    hidden: Buffer
    results: Buffer
    gate: Weight
    up: Weight
    down: Weight
    n_experts: int
    scale: float


@dataclass(frozen=True)
class DropUnscored:
    """Later operations run only on the tokens whose logits were asked for. No Attention may follow."""


@dataclass(frozen=True)
class Logits:
    """The program's result, and its last operation: scale * (head @ x)"""

    x: Buffer
    head: Weight
    scale: float


Op = (
    Embed
    | RmsNorm
    | MatMul
    | MatMulAdd
    | GatedMatMul
    | AddBias
    | RopeAngles
    | Rope
    | Attention
    | Route
    | Experts
    | DropUnscored
    | Logits
)


@dataclass(frozen=True)
class Program:
    units: tuple[Unit, ...]
    ops: tuple[Op, ...]
    scratch_width: int  # Floats a token, over all buffers.
    batch: int  # Most tokens in one pass. Executors split longer steps.
    context: int  # Slots in each KV cache.
    kv_type: KvType
    n_vocab: int  # Rows of the head, which may be more than the tokenizer has tokens.
