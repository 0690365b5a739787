"""What a record says of the machine that made it. Boards get shared, so nothing here names its owner."""

import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from smol.scoreboard.records import Device


def local_device() -> Device:
    return Device(
        cpu=_cpu_name(),
        cores=psutil.cpu_count() or 1,
        ram_total_bytes=psutil.virtual_memory().total,
        system=f"{platform.system()} {platform.machine()}",
    )


def _cpu_name() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        if platform.system() == "Darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        # ARM boards give their name as Model or Hardware.
        if found := re.search(r"^(?:model name|Model|Hardware)\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1].strip()
    return platform.processor() or platform.machine()
