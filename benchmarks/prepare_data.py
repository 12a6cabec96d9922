"""Does `dstrain prepare` scale? Time and memory for two sizes of data, a second start, and a kill at half.

    python benchmarks/prepare_data.py PAIRS.jsonl [--rows 1000000 10000000] [--model MODEL]

Each row joins two random prompts of PAIRS.jsonl, and their responses. Memory is the peak, over the command
and its workers together, of the pages that no file backs, with shared pages counted once. It is read from
/proc, so this needs Linux.

The kill is a SIGKILL to the command and its workers, once half of the tokenising time has passed. The
repeated work is what both starts do beyond an unbroken command. It is given in parts that were begun, which
is exact, and in CPU time without the start-ups, which is as noisy as the machine.
"""

import argparse
import contextlib
import json
import platform
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

SAMPLE_SECONDS = 0.25
DRAFTS = "cache/parts/*/.*-*-*.*.partial"  # each try at a part has a folder with a new name


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gb: float
    parts_begun: int


def write_rows(path: Path, count: int, pairs: list[dict[str, str]]) -> None:
    draw = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            first, second = draw.choices(pairs, k=2)
            row = {key: f"{first[key]} {second[key]}" for key in ("prompt", "response")}
            print(json.dumps(row, ensure_ascii=False), file=file)


def prepare(config: Path, kill_after: float = float("inf")) -> Usage:
    """Measure one whole command, start-up included."""
    left_over, drafts = set(config.parent.glob(DRAFTS)), set()
    start, peak, cpu_seconds = time.perf_counter(), 0, {}
    process = psutil.Popen([sys.executable, "-m", "dstrain", "prepare", str(config)], stdout=sys.stderr)
    while process.poll() is None:
        anonymous, is_killed = 0, time.perf_counter() - start > kill_after
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
            for member in [*process.children(recursive=True), process]:
                pages = Path(f"/proc/{member.pid}/smaps_rollup").read_text()
                anonymous += sum(int(size) << 10 for size in re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", pages))
                cpu_seconds[member.pid] = sum(member.cpu_times()[:2])
                if is_killed:
                    member.kill()
        peak = max(peak, anonymous)
        with contextlib.suppress(FileNotFoundError):
            drafts.update(config.parent.glob(DRAFTS))
        with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            process.wait(SAMPLE_SECONDS)
    if process.returncode and time.perf_counter() - start < kill_after:
        sys.exit(process.returncode)
    return Usage(time.perf_counter() - start, sum(cpu_seconds.values()), peak / 1e9, len(drafts - left_over))


def manifest(cache: Path) -> str:
    """The entry's manifest, which has a hash of all its tokens."""
    [path] = cache.glob("tokens/*/manifest.json")
    return path.read_text()


def measure(folder: Path, rows: int, arguments: argparse.Namespace) -> dict[str, float]:
    pairs = list(map(json.loads, arguments.pairs.read_text(encoding="utf-8").splitlines()))
    write_rows(data := folder / "rows.jsonl", rows, pairs)
    settings = {
        "output": str(folder / "run"),
        "model": {"name": arguments.model, "init": "random"},  # so that no download of weights is timed
        "data": {"train": str(data), "cache_dir": str(cache := folder / "cache")},
    }
    (config := folder / "config.yaml").write_text(json.dumps(settings))
    cold, warm = prepare(config), prepare(config)
    result = {
        "rows": rows,
        "file_mb": round(data.stat().st_size / 1e6),
        "cache_mb": round(sum(path.stat().st_size for path in cache.glob("tokens/*/*")) / 1e6),
        "first_start_s": round(cold.seconds, 1),
        "peak_anonymous_gb": round(cold.peak_gb, 3),
        "second_start_s": round(warm.seconds, 1),
    }
    if rows in arguments.killed:
        unbroken = manifest(cache)
        shutil.rmtree(cache)
        killed, resumed = prepare(config, (cold.seconds + warm.seconds) / 2), prepare(config)
        work = cold.cpu_seconds - warm.cpu_seconds
        both = killed.cpu_seconds + resumed.cpu_seconds - 2 * warm.cpu_seconds
        result |= {
            "killed_after_s": round(killed.seconds, 1),
            "resumed_s": round(resumed.seconds, 1),
            "parts": cold.parts_begun,
            "repeated_parts": killed.parts_begun + resumed.parts_begun - cold.parts_begun,
            "repeated_cpu_share": round(both / work - 1, 3),
            "same_tokens": manifest(cache) == unbroken,
        }
    print(json.dumps(result), file=sys.stderr)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--rows", type=int, nargs=2, default=[1_000_000, 10_000_000])
    parser.add_argument("--killed", type=int, nargs="*", default=[1_000_000], help="the sizes to kill, too")
    parser.add_argument("--model", default="FacebookAI/xlm-roberta-base")
    arguments = parser.parse_args()
    results = []
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(Path(folder), rows, arguments))
    small, large = results
    report = {
        "machine": f"{len(psutil.Process().cpu_affinity())} cores, {platform.machine()}",
        "python": platform.python_version(),
        "model": arguments.model,
        "results": results,
        "time_growth": round(large["first_start_s"] / small["first_start_s"], 2),
        "memory_growth": round(large["peak_anonymous_gb"] / small["peak_anonymous_gb"], 3),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
