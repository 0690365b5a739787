"""Squeeze language models onto tiny devices. docs/python.md describes these names; all others are private."""

from importlib import import_module
from typing import TYPE_CHECKING

from smol.version import VERSION

if TYPE_CHECKING:
    from smol.benchmark.sweeps import bench, sweep
    from smol.cache import list_cache, remove_from_cache
    from smol.engine.chat import Chat
    from smol.engine.reply import Reply
    from smol.engine.sampling import Sampling
    from smol.errors import SmolError
    from smol.model import Model
    from smol.model_files import convert, inspect, repack
    from smol.options import RunOptions
    from smol.planning import plan, probe
    from smol.pruning import prune
    from smol.reporter import Reporter
    from smol.scoreboard.board import read_scoreboard

__version__ = VERSION
__all__ = [
    "Chat",
    "Model",
    "Reply",
    "Reporter",
    "RunOptions",
    "Sampling",
    "SmolError",
    "bench",
    "convert",
    "inspect",
    "list_cache",
    "plan",
    "probe",
    "prune",
    "read_scoreboard",
    "remove_from_cache",
    "repack",
    "sweep",
]

# Each name is imported on first use, so that `smol --help` loads no NumPy.
_HOMES = {
    "Chat": "smol.engine.chat",
    "Model": "smol.model",
    "Reply": "smol.engine.reply",
    "Reporter": "smol.reporter",
    "RunOptions": "smol.options",
    "Sampling": "smol.engine.sampling",
    "SmolError": "smol.errors",
    "bench": "smol.benchmark.sweeps",
    "convert": "smol.model_files",
    "inspect": "smol.model_files",
    "list_cache": "smol.cache",
    "plan": "smol.planning",
    "probe": "smol.planning",
    "prune": "smol.pruning",
    "read_scoreboard": "smol.scoreboard.board",
    "remove_from_cache": "smol.cache",
    "repack": "smol.model_files",
    "sweep": "smol.benchmark.sweeps",
}

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'smol' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__():
        return sorted({*globals(), *__all__})
