"""IBM's Granite MoE: Llama's attention, routed experts, and four constant multipliers."""

from dataclasses import replace

import numpy as np

from smol.formats.metadata import Metadata
from smol.models.architecture import Architecture, TensorNames
from smol.models.checkpoint_config import CheckpointConfig, decoder_metadata
from smol.models.decoder import DecoderConfig, read_decoder_config
from smol.models.llama import BACKBONE_NAMES

_GATE, _UP, _DOWN = "ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"
_NAMES: TensorNames = {
    **BACKBONE_NAMES,
    # As IBM publishes them.
    "block_sparse_moe.router.layer.weight": ("ffn_gate_inp.weight",),
    "block_sparse_moe.input_linear.weight": (_GATE, _UP),
    "block_sparse_moe.output_linear.weight": (_DOWN,),
    # As transformers 5 holds them.
    "block_sparse_moe.router.weight": ("ffn_gate_inp.weight",),
    "block_sparse_moe.experts.gate_up_proj": (_GATE, _UP),
    "block_sparse_moe.experts.down_proj": (_DOWN,),
    # One by one, as fine-tuning tools leave them.
    "block_sparse_moe.input_linear.experts.{}.weight": (_GATE, _UP),
    "block_sparse_moe.output_linear.experts.{}.weight": (_DOWN,),
    "block_sparse_moe.experts.{}.gate_proj.weight": (_GATE,),
    "block_sparse_moe.experts.{}.up_proj.weight": (_UP,),
    "block_sparse_moe.experts.{}.down_proj.weight": (_DOWN,),
    "block_sparse_moe.experts.{}.w1.weight": (_GATE,),
    "block_sparse_moe.experts.{}.w3.weight": (_UP,),
    "block_sparse_moe.experts.{}.w2.weight": (_DOWN,),
}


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


def _checkpoint_metadata(config: CheckpointConfig) -> Metadata:
    return Metadata(
        {
            **decoder_metadata(config),
            "expert_count": np.uint32(config.count("num_local_experts", 8)),
            "expert_used_count": np.uint32(config.count("num_experts_per_tok", 2)),
            "attention.scale": np.float32(config.number("attention_multiplier", 1)),
            "embedding_scale": np.float32(config.number("embedding_multiplier", 1)),
            "residual_scale": np.float32(config.number("residual_multiplier", 1)),
            "logit_scale": np.float32(config.number("logits_scaling", 1)),
        }
    )


GRANITE_MOE = Architecture("granitemoe", _decoder_config, _checkpoint_metadata, _NAMES)
