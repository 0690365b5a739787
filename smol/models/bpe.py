"""Byte-pair encoding of plain text, by the `tokenizers` library.

The library is given JSON, the one way of building a tokenizer that its versions 0.22 to 1.0 share.
"""

import json
from typing import Any

import tokenizers

from smol.errors import SmolError
from smol.models.pre_tokenizers import DIGIT, GPT2_WORD, PreTokenizer


class Bpe:
    """Byte-level with a pre-tokenizer; without one, on characters with byte fallback, as in SentencePiece."""

    def __init__(self, vocab: dict[str, int], merges: list[str], pre_tokenizer: PreTokenizer | None) -> None:
        spec = {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": {"type": "NFC"} if pre_tokenizer and pre_tokenizer.nfc else None,
            "pre_tokenizer": _splitter(pre_tokenizer) if pre_tokenizer else None,
            "model": {
                "type": "BPE",
                "byte_fallback": pre_tokenizer is None,
                "ignore_merges": bool(pre_tokenizer and pre_tokenizer.ignore_merges),
                "vocab": vocab,
                "merges": merges,
            },
        }
        try:
            built: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
            self._library = built.compile() if hasattr(built, "compile") else built  # A step that 1.0 added.
        except Exception as error:  # The library raises nothing narrower.
            raise SmolError(
                f"The model's vocabulary is damaged: {error}. Download or convert the model again."
            ) from error

    def encode(self, text: str) -> list[int]:
        return list(self._library.encode(text).ids)


def _splitter(pre_tokenizer: PreTokenizer) -> dict[str, Any]:
    # The library has faster code of its own for digits and for GPT-2's words.
    steps: list[dict[str, Any]] = [
        {"type": "Digits", "individual_digits": True}
        if pattern == DIGIT
        else {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.patterns
        if pattern != GPT2_WORD
    ]
    use_regex = GPT2_WORD in pre_tokenizer.patterns
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex})
    return {"type": "Sequence", "pretokenizers": steps}
