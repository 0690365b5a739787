"""Running blocks of a model on whole sequences."""

from collections.abc import Callable

import numpy as np

from smol.errors import SmolError
from smol.formats.spec import Floats
from smol.quant.calibrated import operations
from smol.quant.calibrated.float_model import Block, FloatModel, Tokens
from smol.quant.calibrated.operations import Backward, Setting
from smol.quant.calibrated.workers import Workers

_BATCH_TOKENS = 512


def batches(tokens: Tokens) -> list[slice]:
    """Ranges of the flattened tokens, of whole sequences."""
    size = tokens.shape[1] * max(1, _BATCH_TOKENS // tokens.shape[1])
    return [slice(at, min(at + size, tokens.size)) for at in range(0, tokens.size, size)]


def setting_for(model: FloatModel, tokens: Tokens) -> Setting:
    return Setting(model.matrix, tokens.shape[1], model.angles)


def embed(model: FloatModel, tokens: Tokens) -> Floats:
    return model.table_rows(model.embed.table, tokens.ravel()) * np.float32(model.embed.scale)


def trace(model: FloatModel, block: Block, x: Floats, setting: Setting) -> tuple[dict[str, Floats], list[Backward]]:
    values = {model.residual: x}
    return values, [operations.run(op, values, setting) for op in block]


def forward(model: FloatModel, block: Block, x: Floats, tokens: Tokens, workers: Workers) -> Floats:
    setting, out = setting_for(model, tokens), np.empty_like(x)

    def run(batch: slice) -> None:
        out[batch] = trace(model, block, x[batch], setting)[0][model.residual]

    model.preload(block, workers)
    workers.map(run, batches(tokens))
    model.forget()
    return out


def final_hidden(model: FloatModel, tokens: Tokens, workers: Workers, advance: Callable[[Block], None]) -> Floats:
    x = embed(model, tokens)
    for block in model.blocks:
        x = forward(model, block, x, tokens, workers)
        advance(block)
    return trace(model, (model.final_norm,), x, setting_for(model, tokens))[0][model.head.x.name]


def check_finite(activations: Floats) -> None:
    if not np.isfinite(np.square(activations).sum(axis=-1)).all():
        raise SmolError(
            "The model's activations overflow on the calibration text, so it is damaged. Download it again."
        )
