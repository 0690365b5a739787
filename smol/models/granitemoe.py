"""IBM's Granite MoE: Llama's attention, routed experts, and four constant multipliers."""

from dataclasses import replace

from smol.formats.metadata import Metadata
from smol.models.architecture import Architecture
from smol.models.decoder import DecoderConfig, read_decoder_config


def _decoder_config(metadata: Metadata) -> DecoderConfig:
    config = read_decoder_config(metadata)
    # As in llama.cpp, a multiplier of 0 means "none".
    return replace(
        config,
        attention_scale=metadata.number("granitemoe.attention.scale", 0) or config.attention_scale,
        embedding_scale=metadata.number("granitemoe.embedding_scale", 0) or 1.0,
        residual_scale=metadata.number("granitemoe.residual_scale", 0) or 1.0,
        logit_scale=1 / (metadata.number("granitemoe.logit_scale") or 1.0),
    )


GRANITE_MOE = Architecture("granitemoe", _decoder_config)
