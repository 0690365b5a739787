"""What a model family's module provides."""

from collections.abc import Callable
from dataclasses import dataclass

from smol.formats.metadata import Metadata
from smol.models.decoder import DecoderConfig


@dataclass(frozen=True)
class Architecture:
    name: str  # GGUF's `general.architecture`.
    decoder_config: Callable[[Metadata], DecoderConfig]
