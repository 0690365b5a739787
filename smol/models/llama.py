"""Llama, and the many models that share its shape, such as SmolLM2."""

from smol.models.architecture import Architecture
from smol.models.decoder import read_decoder_config

LLAMA = Architecture("llama", read_decoder_config)
