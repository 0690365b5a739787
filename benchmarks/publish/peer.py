"""Running llama.cpp's tools."""

import json
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.publish.lineup import N_PREFILL, REPEATS
from smol.scoreboard.records import Record

_WATCH_SECONDS = 0.2


def run_tool(tool: Path, *arguments: object) -> tuple[str, int]:
    """Its stdout, and the most memory that it was seen to hold. A child's own count would include its parent's."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        peak_bytes = 0
        with subprocess.Popen([tool, *map(str, arguments)], stdout=output, stderr=log) as child:
            while child.poll() is None:
                with suppress(psutil.Error):
                    peak_bytes = max(peak_bytes, psutil.Process(child.pid).memory_info().rss)
                time.sleep(_WATCH_SECONDS)
        if child.returncode:
            log.seek(0)
            raise SystemExit(f"{tool.name} failed:\n{log.read()[-1000:].decode(errors='replace')}")
        output.seek(0)
        return output.read().decode(errors="replace"), peak_bytes


def time_like(ours: Record, folder: Path, path: Path) -> Record:
    """llama-bench's speeds, in a record that is otherwise that of smol's run on the same file."""
    counts = ("-p", N_PREFILL, "-n", ours["options"]["n_decode"], "-r", REPEATS, "-t", ours["options"]["threads"])
    output, peak_bytes = run_tool(folder / "llama-bench", "-m", path, *counts, "-o", "json")
    prefill, decode = sorted(json.loads(output[output.index("[\n") :]), key=lambda row: row["n_gen"])
    unknown = ("hit_rate", "flash_busy", "temperature_c", "clock_hz", "charge_percent", "joules_per_token", "throttled")
    theirs: Any = {
        **ours,
        **dict.fromkeys(unknown),
        "id": ours["id"] + "-peer",
        "backend": "llama.cpp",
        "bytes": path.stat().st_size,
        "prefill_tok_s": prefill["avg_ts"],
        "prefill_tok_s_stdev": prefill["stddev_ts"],
        "decode_tok_s": decode["avg_ts"],
        "decode_tok_s_stdev": decode["stddev_ts"],
        "peak_ram_bytes": peak_bytes,
        "flash_bytes_per_token": 0,
    }
    record: Record = theirs
    return record


def perplexity(folder: Path, path: Path, text: Path, chunk_tokens: int) -> float:
    """From the last running figure on stdout, as the summary on stderr is sometimes lost."""
    output, _ = run_tool(folder / "llama-perplexity", "-m", path, "-f", text, "-c", chunk_tokens, "-t", 1)
    return float(re.findall(r"\[\d+\]([\d.]+),", output)[-1])
