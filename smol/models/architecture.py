"""What a model family's module provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from smol.formats.metadata import Metadata
from smol.models.checkpoint_config import CheckpointConfig
from smol.models.decoder import DecoderConfig

# From a checkpoint's name, less "model." or "model.layers.N.", to GGUF's, less "blk.N.".
# "{}" stands for an expert's number. A tensor with several GGUF names is cut by rows into equal parts.
TensorNames = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class Architecture:
    name: str  # GGUF's `general.architecture`, and config.json's `model_type`.
    decoder_config: Callable[[Metadata], DecoderConfig]
    checkpoint_metadata: Callable[[CheckpointConfig], Metadata]  # Keys come without the "name." prefix.
    tensor_names: TensorNames
    # transformers rotates a head's two halves against each other, and GGUF neighbouring pairs.
    paired_rows: tuple[str, ...] = ("attn_q.weight", "attn_q.bias", "attn_k.weight", "attn_k.bias")
