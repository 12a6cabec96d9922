"""What the benchmarks share: a fresh process for each contender, its peak memory, and the machine's name."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

ALLOCATOR = {"THP_MEM_ALLOC_ENABLE": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
"""The allocator settings that dstrain turns on for itself, and so every peer gets."""


def run_measured(command: list[str], log: Path, environment: dict[str, str] | None = None) -> float:
    """Run a command to its end, and return the peak resident memory of it and its children, in GiB."""
    peak = 0
    with log.open("wb") as output:
        variables = {**os.environ, **(environment or {})}
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=variables)
        ended = threading.Event()

        def watch() -> None:
            nonlocal peak
            while not ended.wait(0.1):
                with suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(_high_water_mark(member) for member in family))

        watcher = threading.Thread(target=watch)
        watcher.start()
        code = process.wait()
        ended.set()
        watcher.join()
    if code:
        sys.exit(f"{' '.join(command)} ended with {code}:\n{log.read_text()[-3000:]}")
    return peak / 2**30


def _high_water_mark(process: psutil.Process) -> int:
    """The kernel's own record, which no peak between two samples escapes."""
    with suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return process.memory_info().rss


class UnbackedMemory:
    """While open, watches the most memory without a file behind it that any one process of a family holds."""

    def __init__(self, pid: int | None = None) -> None:
        self._process, self._ended = psutil.Process(pid), threading.Event()
        self._watcher = threading.Thread(target=self._watch)
        self.peak = self.at_start = self._now()

    def __enter__(self) -> "UnbackedMemory":
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._watcher.join()

    def _watch(self) -> None:
        while not self._ended.wait(0.01):
            self.peak = max(self.peak, self._now())

    def _now(self) -> int:
        with suppress(psutil.Error):
            family = [member.memory_info() for member in (self._process, *self._process.children(True))]
            return max(memory.rss - memory.shared for memory in family)
        return 0


def dstrain_command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "dstrain", *map(str, arguments)]


def read_lines(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def tokens_per_second(steps: list[dict], warm_up: int = 1) -> float:
    """From lines with `tokens` and `tokens_per_s`, as in metrics.jsonl."""
    timed = steps[warm_up:]
    return sum(step["tokens"] for step in timed) / sum(
        step["tokens"] / step["tokens_per_s"] for step in timed
    )


def machine() -> dict[str, object]:
    import cpuinfo  # comes with DeepSpeed
    import torch

    return {
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", platform.processor()),
        "cores": psutil.cpu_count(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        **{name: importlib.metadata.version(name) for name in ("torch", "transformers", "deepspeed")},
    }
