"""How much memory a program takes when all its weights are resident."""

from smol.errors import SmolError
from smol.program import Attention, Program

WORKING_BYTES = 20_000_000  # Buffers, logits, stacks and code.


def weight_bytes(program: Program) -> int:
    return sum(unit.size_bytes for unit in program.units)


def kv_bytes_per_token(program: Program) -> int:
    layers = [op for op in program.ops if isinstance(op, Attention)]
    if program.kv_type == "q8":
        return sum(2 * (op.k.width + 4 * op.k.width // op.head_dim) for op in layers)
    return sum(4 * op.k.width for op in layers)


def check_fits(program: Program, available_bytes: int) -> None:
    """Refuse now what the system would kill in the middle of a long reply."""
    fixed, per_token = weight_bytes(program) + WORKING_BYTES, kv_bytes_per_token(program)
    needed = fixed + per_token * program.context
    if needed <= available_bytes:
        return
    context = (available_bytes - fixed) // max(1, per_token) // 64 * 64
    remedy = f"Lower the context to -c {context}" if context > 0 else "Convert the model to a smaller type"
    raise SmolError(
        f"The model needs {needed / 1e6:,.0f} MB with a context of {program.context:,} tokens, but "
        f"{available_bytes / 1e6:,.0f} MB of memory is free. {remedy}, or close other programs."
    )
