"""Choosing an executor for a program, and starting it."""

from importlib.util import find_spec
from pathlib import Path

from smol.devices.local import available_ram_bytes, default_threads, forced_isa, local_target
from smol.engine.executor import Executor
from smol.engine.footprint import check_fits
from smol.engine.native_executor import NativeExecutor
from smol.errors import SmolError
from smol.kernels.build import BuildError, native_executor
from smol.program import Program
from smol.reporter import SILENT, Reporter

__all__ = ["local_target", "open_executor"]

MAX_THREADS = 256


def open_executor(
    path: Path, program: Program, *, backend: str = "auto", threads: int | None = None, reporter: Reporter = SILENT
) -> Executor:
    threads = threads or default_threads()
    if not 1 <= threads <= MAX_THREADS:
        raise SmolError(f"The number of threads (-t) cannot be {threads}. Give 1 to {MAX_THREADS}.")
    check_fits(program, available_ram_bytes())
    has_numba = find_spec("numba") is not None
    if backend != "numba":
        try:
            return NativeExecutor(native_executor(reporter), path, program, threads, forced_isa())
        except BuildError as error:
            if backend == "native" or not has_numba:
                raise
            reporter.note(f"Using the slower Numba executor, as the native one could not be built. {error}")
    if not has_numba:
        raise SmolError("Numba is not installed. Run `pip install numba`, or leave out --backend.")
    from smol.engine.numba_executor import NumbaExecutor

    return NumbaExecutor(path, program, threads, reporter)
