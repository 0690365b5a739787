"""Which format each tensor gets."""

import numpy as np

from smol.formats.k_blocks import Q4_K
from smol.formats.model_file import ModelFile, Tensor
from smol.formats.model_writer import stored_tensor
from smol.formats.registry import F16, F32
from smol.formats.sign_blocks import Q1_0, TQ1_0, TQ2_0
from smol.formats.small_blocks import Q4_0, Q5_0, Q5_1, Q8_0
from smol.formats.spec import FloatFormat, Floats, WeightFormat
from smol.models.checkpoint import EMBEDDING, HEAD
from smol.reporter import Reporter

_SIGN_FORMATS = (TQ1_0, TQ2_0, Q1_0)
_WIDER_FORMATS = (Q4_0, Q5_0, Q5_1, Q8_0, F16)  # The smallest first. Whatever fits no block of 32 fits F16.


def choose_formats(
    model: ModelFile, asked: WeightFormat, *, portable: bool, reporter: Reporter
) -> tuple[list[Tensor], list[str]]:
    """The output's tensors, and those of them that were widened, as "name (TYPE)"."""
    formats = {name: F32 if _stays_exact(tensor) else asked for name, tensor in model.tensors.items()}
    if asked in _SIGN_FORMATS:
        formats |= _spare_the_vocabulary(model, asked, reporter)
        _warn_unless_trained_for(model, [name for name, fmt in formats.items() if fmt is asked], asked, reporter)
    tensors, widened = [], []
    for name, fmt in formats.items():
        source = model.tensors[name]
        if portable and source.cols % fmt.block:
            # Strictly wider: at equal bits, a K format is better than one with blocks of 32.
            fmt = next(f for f in _WIDER_FORMATS if _bits(f) > _bits(fmt) and source.cols % f.block == 0)
            widened.append(f"{name} ({fmt.name})")
        tensors.append(stored_tensor(name, source.shape, fmt))
    _note_requantizing(model, tensors, reporter)
    return tensors, widened


def _stays_exact(tensor: Tensor) -> bool:
    """Norms, biases and routers are tiny, and an error in one reaches every token."""
    return len(tensor.shape) == 1 or tensor.name.endswith("ffn_gate_inp.weight")


def _bits(fmt: WeightFormat) -> float:
    return 8 * fmt.block_bytes / fmt.block


def _spare_the_vocabulary(model: ModelFile, asked: WeightFormat, reporter: Reporter) -> dict[str, WeightFormat]:
    """Most ternary models keep a float embedding and head, and are ruined without them."""
    names = [name for name in (EMBEDDING, HEAD) if name in model.tensors and not _is_exact(model, name, asked)]
    if names:
        reporter.note(f"{' and '.join(names)} would not survive {asked.name}, so smol uses {Q4_K.name} there.")
    return dict.fromkeys(names, Q4_K)


def _warn_unless_trained_for(model: ModelFile, names: list[str], asked: WeightFormat, reporter: Reporter) -> None:
    if not all(_is_exact(model, name, asked) for name in names):
        kind = "1-bit" if asked is Q1_0 else "ternary"
        reporter.note(
            f"This model was not trained with {kind} weights, so as {asked.name} it will write nonsense. "
            "The file is good for measuring speed only. Use q4_k for a small model that works."
        )


def _is_exact(model: ModelFile, name: str, fmt: WeightFormat) -> bool:
    """Whether each block of a tensor has one magnitude, or in a ternary format, that and zero."""
    tensor = model.tensors[name]

    def fits(weights: Floats) -> bool:
        sizes = np.pad(np.abs(weights), ((0, 0), (0, -tensor.cols % fmt.block)), "edge").reshape(-1, fmt.block)
        at_peak = sizes == sizes.max(axis=1, keepdims=True)
        return bool(at_peak.all() if fmt is Q1_0 else (at_peak | (sizes == 0)).all())

    slabs = ((matrix, rows) for matrix in range(tensor.n_matrices) for rows in tensor.slabs())
    with np.errstate(invalid="ignore"):
        return all(fits(model.read_floats(tensor, *slab)) for slab in slabs)


def _note_requantizing(model: ModelFile, tensors: list[Tensor], reporter: Reporter) -> None:
    changes = {(model.tensors[tensor.name].format, tensor.format) for tensor in tensors}
    rounded_twice = {
        old.name
        for old, new in changes
        if old != new
        and not isinstance(old, FloatFormat)
        and not isinstance(new, FloatFormat)
        and not (old in _SIGN_FORMATS and new in _SIGN_FORMATS)  # Exact, or else it has had its warning.
    }
    if rounded_twice:
        reporter.note(
            f"Requantizing weights that are already {', '.join(sorted(rounded_twice))}, so the errors add up. "
            "Converting the original checkpoint gives a better model."
        )
