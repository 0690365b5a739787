"""Llama, and the many models that share its shape, such as SmolLM2."""

from smol.models.architecture import Architecture, TensorNames
from smol.models.checkpoint_config import decoder_metadata
from smol.models.decoder import read_decoder_config

# Everything but the feed-forward block.
BACKBONE_NAMES: TensorNames = {
    "embed_tokens.weight": ("token_embd.weight",),
    "input_layernorm.weight": ("attn_norm.weight",),
    "self_attn.q_proj.weight": ("attn_q.weight",),
    "self_attn.q_proj.bias": ("attn_q.bias",),
    "self_attn.k_proj.weight": ("attn_k.weight",),
    "self_attn.k_proj.bias": ("attn_k.bias",),
    "self_attn.v_proj.weight": ("attn_v.weight",),
    "self_attn.v_proj.bias": ("attn_v.bias",),
    "self_attn.o_proj.weight": ("attn_output.weight",),
    "self_attn.o_proj.bias": ("attn_output.bias",),
    "post_attention_layernorm.weight": ("ffn_norm.weight",),
    "norm.weight": ("output_norm.weight",),
    "lm_head.weight": ("output.weight",),
}
_NAMES: TensorNames = {
    **BACKBONE_NAMES,
    "mlp.gate_proj.weight": ("ffn_gate.weight",),
    "mlp.up_proj.weight": ("ffn_up.weight",),
    "mlp.down_proj.weight": ("ffn_down.weight",),
}

LLAMA = Architecture("llama", read_decoder_config, decoder_metadata, _NAMES)
