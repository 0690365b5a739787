"""What a record is called in a table or a chart."""

import re
from collections.abc import Sequence
from functools import lru_cache

from smol.scoreboard.records import Record
from smol.sizes import show_size

_MAX_NAME_CHARACTERS = 300
_VARIANT = re.compile(r"[-_. ](?=(?:[it]?q\d|b?f16|f32|fit|ternary|1bit|pruned|llama-q))", re.IGNORECASE)


def plain(text: str) -> str:
    """A stranger's text on one line, with whatever could steer a terminal or break a file spelt out."""
    text = shorten(text, _MAX_NAME_CHARACTERS)
    return text if text.isprintable() else "".join(c if c.isprintable() else _spell(ord(c)) for c in text)


def shorten(text: str, most: int) -> str:
    """Files of one model differ at the end of their names, so the middle goes."""
    kept = (most - 3) // 2
    return text if len(text) <= most else f"{text[:kept]}...{text[-kept:]}"


def is_peer(record: Record) -> bool:
    """Whether another program was measured."""
    return record["backend"] not in ("native", "numba")


@lru_cache(maxsize=1024)
def split_name(name: str) -> tuple[str, str]:
    """The model, and its variant if the name shows one: SmolLM2-135M and Q4_0."""
    model, *variant = _VARIANT.split(plain(name.removesuffix(".gguf")), maxsplit=1)
    return model, "".join(variant)


def describe_run(record: Record) -> str:
    options = record["options"]
    tests = (("p", options["n_prefill"]), ("n", options["n_decode"]), ("d", options["depth"]))
    words = [*_executor(record), *(f"{letter}{count}" for letter, count in tests if count), *_dials(record)]
    if rate := options["flash_bytes_per_s"]:
        words.append(f"flash-{show_size(rate)}")
    words += ["emulated"] * bool(rate or record["emulated"])
    return plain(" ".join(words))


def telling_words(records: Sequence[Record]) -> list[str]:
    """For each record, what is not so for all of them. A chart shows another program by a shape, not a word."""
    words = [[*_executor(record)[is_peer(record) :], *_dials(record)] for record in records]
    ours = [own for own, record in zip(words, records, strict=True) if not is_peer(record)] or words
    common = set.intersection(*map(set, ours)) if ours else set()
    return [plain(" ".join(word for word in own if word not in common)) for own in words]


def _executor(record: Record) -> list[str]:
    return [record["isa"] if record["backend"] == "native" else record["backend"], f"t{record['options']['threads']}"]


def _dials(record: Record) -> list[str]:
    options = record["options"]
    words = [] if options["kv"] == "f16" else [f"kv-{options['kv']}"]
    words += [f"ram-{show_size(size)}"] if (size := options["ram_bytes"]) else []
    dials = {"experts": options["experts"], "bias": options["route_bias"], "sparsity": options.get("sparsity")}
    words += [f"{name}-{dial:g}" for name, dial in dials.items() if dial]
    words += [f"draft-{draft}"] if (draft := options.get("draft")) else []
    return words + ["headless"] * options.get("headless", False) + ["throttled"] * bool(record.get("throttled"))


def _spell(code: int) -> str:
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"
