"""What a planned program will hold, read and achieve, with a given number of tokens in its context."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from smol.devices.profile import FlashSpeeds
from smol.engine import footprint, planner
from smol.program import Embed, Experts, Logits, Program, dense_units, expert_layers, min_shares

# The share of expert uses that miss, by the share of a layer's experts that is cached.
# Replayed from the routing of Granite 3.1 1B-A400M, while it replied to twelve chat, code and maths prompts.
_CACHED_SHARES = (0, 0.0625, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1)
_MISS_RATES = (1, 0.83, 0.70, 0.50, 0.35, 0.23, 0.135, 0.07, 0.025, 0)
# The share of those that is still read, by --route-bias over the mean share.
_MIN_SHARES = (0, 0.4, 0.64, 0.8, 1, 1.6, 8)
_READS_LEFT = (1, 0.95, 0.75, 0.55, 0.36, 0.15, 0.12)
_INTERFERENCE = 0.3  # Reading and arithmetic share the cores and the memory.
_HIDDEN_SHARE = 0.7  # Of the experts' arithmetic, which goes on while a layer's misses load.


@dataclass(frozen=True)
class Forecast:
    n_tokens: int  # In the context.
    memory_bytes: dict[str, int]  # By use.
    resident_bytes: int  # The sum of those.
    flash_bytes_per_token: int
    expert_hit_rate: float | None  # None for a dense model.
    predicted_tok_s: float
    bottleneck: str  # "flash" or "compute"


def bytes_per_token(program: Program, n_tokens: int) -> int:
    """What one token of a resident program meets: its weights, and the KV cache."""
    total = footprint.weight_bytes(program) + footprint.kv_bytes_per_token(program) * n_tokens
    heads = {op.head.unit for op in program.ops if isinstance(op, Logits)}
    for op in program.ops:
        if isinstance(op, Embed) and op.table.unit not in heads:
            total -= sum(program.units[unit].size_bytes for unit in op.table.units)
        if isinstance(op, Experts):
            total -= (op.n_experts - op.route.width // 2) * program.units[op.gate.unit].size_bytes
    return total


def forecast(program: Program, threads: int, n_tokens: int, flash: FlashSpeeds, bytes_per_s: float) -> Forecast:
    """`bytes_per_s` is the rate at which the kernels get through this model's weights."""
    compute_seconds = bytes_per_token(program, n_tokens) / bytes_per_s
    layers, paging = expert_layers(program), program.paging
    memory = {"executor": footprint.overhead_bytes(program, threads), "KV cache": footprint.kv_bytes(program, n_tokens)}
    if paging is None:
        memory |= {"buffers": footprint.buffer_bytes(program, program.batch)}
        memory |= {"pinned weights": footprint.weight_bytes(program)}
        hit_rate = 1.0 if layers else None
        return Forecast(n_tokens, memory, sum(memory.values()), 0, hit_rate, 1 / compute_seconds, "compute")

    cells = Counter(planner.live_cells(program, n_tokens))
    sizes = {unit: program.units[unit].size_bytes for unit in dense_units(program)}
    streamed = [size for unit, size in sizes.items() if not cells[unit]]
    dense_seconds = sum(size / flash.rate(size, paging.n_readers) for size in streamed)
    cached_bytes = used_bytes = missed_bytes = expert_seconds = 0.0
    for op, min_share in zip(layers, min_shares(program), strict=True):
        size, k = program.units[op.gate.unit].size_bytes, op.route.width // 2
        miss_rate = np.interp(cells[op.gate.unit] / op.n_experts, _CACHED_SHARES, _MISS_RATES)
        n_misses = float(k * miss_rate * np.interp(k * min_share, _MIN_SHARES, _READS_LEFT))
        cached_bytes += cells[op.gate.unit] * size
        used_bytes += k * size
        missed_bytes += n_misses * size
        expert_seconds += n_misses * size / flash.rate(size, min(paging.n_readers, max(1, n_misses / 2)))
    # The ring runs beside all the arithmetic, but a layer's misses are known only once its router has run.
    hidden_seconds = min(expert_seconds, _HIDDEN_SHARE * used_bytes / bytes_per_s)
    beside_seconds = compute_seconds - hidden_seconds
    seconds = expert_seconds + max(dense_seconds, beside_seconds) + _INTERFERENCE * min(dense_seconds, beside_seconds)
    memory |= {
        "buffers": footprint.buffer_bytes(program, 1),
        "read slots": planner.slots_bytes(paging),
        "pinned weights": footprint.vector_bytes(program) + sum(sizes.values()) - sum(streamed),
        **({"cached experts": int(cached_bytes)} if layers else {}),
    }
    return Forecast(
        n_tokens=n_tokens,
        memory_bytes=memory,
        resident_bytes=sum(memory.values()),
        flash_bytes_per_token=sum(streamed) + int(missed_bytes),
        expert_hit_rate=1 - missed_bytes / used_bytes if layers else None,
        predicted_tok_s=1 / seconds,
        bottleneck="flash" if dense_seconds + expert_seconds > compute_seconds else "compute",
    )
