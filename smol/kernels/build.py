"""Compiling the native executor, once for each state of its sources."""

import hashlib
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

from smol.errors import SmolError
from smol.files import cache_dir, write_atomically
from smol.reporter import SILENT, Reporter

SOURCES = Path(__file__).parent / "native"
# A multiply and an add are fused only where the source says so, or results would depend on the batch.
FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-pthread", "-Wall", "-Wextra")


class BuildError(SmolError):
    """There is no native executor to be had on this machine."""


def native_executor(reporter: Reporter = SILENT) -> Path:
    """The cached program, built first if need be."""
    digest = hashlib.sha256(repr((FLAGS, os.environ.get("CC", ""))).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    path = cache_dir() / "executors" / f"{sys.platform}-{platform.machine()}-{digest.hexdigest()[:12]}" / "executor"
    if not path.is_file() or not os.access(path, os.X_OK):
        compiler = find_compiler()
        with reporter.task("Building the native executor (only once)"):
            compile_executor(compiler, path)
    return path


def find_compiler() -> list[str]:
    if os.name != "posix":
        raise BuildError("The native executor needs Linux or macOS. On Windows, run smol under WSL.")
    if chosen := os.environ.get("CC", "").strip():
        try:
            return shlex.split(chosen)
        except ValueError as error:
            raise BuildError(f"CC is not a command: {error}. Correct it, or unset it.") from error
    if (zig := find_spec("ziglang")) and zig.origin:
        # Zig would tune all code for this processor. The executor chooses its kernels when it starts.
        return [str(Path(zig.origin).with_name("zig")), "cc", "-mcpu=baseline", "-g0"]
    if system := shutil.which("cc"):
        return [system]
    raise BuildError("There is no C compiler. Run `pip install ziglang`, or set CC.")


def compile_executor(compiler: Sequence[str], output: Path) -> None:
    kernels = sorted(SOURCES.glob("isa_*.c"))
    others = sorted(set(SOURCES.glob("*.c")) - set(kernels))
    try:
        with tempfile.TemporaryDirectory(prefix="smol-build-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            objects = [folder / f"{source.stem}.o" for source in kernels]
            # The kernels take nearly all the time, so each instruction set gets a process.
            commands = [[*compiler, *FLAGS, "-c", str(s), "-o", str(o)] for s, o in zip(kernels, objects, strict=True)]
            _run_together(commands, folder)
            _run_together([[*compiler, *FLAGS, *others, *objects, "-lm", "-o", folder / "executor"]], folder)
            program = (folder / "executor").read_bytes()
    except OSError as error:
        raise BuildError(f"Could not compile with {compiler[0]}: {error.strerror}. Check CC, and TMPDIR.") from error
    with write_atomically(output, force=True, size_bytes=len(program)) as file:
        file.write(program)
        os.fchmod(file.fileno(), 0o755)


def _run_together(commands: Sequence[Sequence[str | Path]], folder: Path) -> None:
    """Whatever the compilers write goes into `folder`, and none of them outlives the call."""
    environment = os.environ | dict.fromkeys(("TMPDIR", "ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder))
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile(dir=folder))
        processes = []
        for command in commands:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
            )
            stack.callback(_end_group, process)
            processes.append(process)
        if any(process.wait() for process in processes):
            log.seek(0)
            lines = log.read().decode(errors="replace").strip().splitlines() or ["no message"]
            cause = next((line for line in lines if "error" in line), lines[-1])[:300]
            raise BuildError(f"{commands[0][0]} failed ({cause}). Set CC to gcc 9, clang 10 or a later one.")


def _end_group(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
