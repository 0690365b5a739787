"""The files and settings of the published board."""

from dataclasses import dataclass
from typing import NamedTuple

SOURCES = {
    "s135": ("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "s360": ("SmolLM2-360M", "HuggingFaceTB/SmolLM2-360M-Instruct"),
    "granite": ("Granite-1B-A400M", "ibm-granite/granite-3.1-1b-a400m-instruct"),
    "s17": ("SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
}
FIT_BYTES = {"s135": 66_000_000, "s17": 674_620_000}
PEER_Q2_K, FIT, PRUNED = "llama-q2_k", "fit", "pruned"

MB = 1_000_000
EMMC_BYTES_PER_S = 278 * MB
N_PREFILL, N_DECODE, REPEATS = 64, 32, 3


class File(NamedTuple):
    model: str
    recipe: str  # A type, or one of the three above.

    @property
    def name(self) -> str:
        return f"{self.model}-{self.recipe}.gguf"

    @property
    def title(self) -> str:
        variant = {PEER_Q2_K: "Q2_K", FIT: FIT, PRUNED: "Q8_0-pruned"}.get(self.recipe, self.recipe.upper())
        return f"{SOURCES[self.model][0]}-{variant}"


@dataclass(frozen=True)
class Entry:
    file: File
    has_peer: bool = False  # Whether llama.cpp is timed on the file too.
    ram_bytes: int | None = None  # With a budget, the flash is emulated.
    experts: int | None = None
    route_bias: float = 0.0
    draft: File | None = None
    n_decode: int = N_DECODE


_GRANITE, _LARGEST, _SMALLEST = File("granite", PEER_Q2_K), File("s17", FIT), File("s135", FIT)

ENTRIES = (
    Entry(File("s135", "q8_0"), has_peer=True),
    Entry(File("s135", PRUNED)),
    Entry(File("s135", "q4_0")),
    Entry(File("s135", PEER_Q2_K), has_peer=True),
    Entry(_SMALLEST),
    Entry(File("s360", "q8_0"), has_peer=True),
    Entry(File("s360", "q4_0")),
    Entry(File("s360", PEER_Q2_K), has_peer=True),
    Entry(File("granite", "q8_0")),
    Entry(File("granite", "q4_0"), has_peer=True),
    Entry(_GRANITE, has_peer=True),
    Entry(_GRANITE, experts=6),
    Entry(File("s17", "q4_0"), has_peer=True),
    Entry(File("s17", PEER_Q2_K), has_peer=True),
    Entry(_LARGEST, has_peer=True),
    Entry(_SMALLEST, ram_bytes=64 * MB),
    Entry(File("s135", "q8_0"), ram_bytes=250 * MB),
    Entry(File("s360", "q4_0"), ram_bytes=250 * MB),
    Entry(File("s360", "q8_0"), ram_bytes=250 * MB, n_decode=4),
    Entry(_GRANITE, ram_bytes=64 * MB, n_decode=6),
    Entry(_GRANITE, ram_bytes=250 * MB),
    Entry(_GRANITE, ram_bytes=250 * MB, experts=6),
    Entry(_GRANITE, ram_bytes=250 * MB, route_bias=0.1),
    Entry(_GRANITE, ram_bytes=400 * MB),
    Entry(_LARGEST, ram_bytes=400 * MB, n_decode=3),
    Entry(_LARGEST, ram_bytes=400 * MB, draft=_SMALLEST, n_decode=20),
)
