"""Does `dstrain prepare` scale? Time and memory for two sizes of data, and for a second start.

    python benchmarks/prepare_data.py [--rows 100000 1000000] [--model FacebookAI/xlm-roberta-base]

The rows are synthetic sentences. Memory is the peak, over the command and its workers together, of the
pages that no file backs, with shared pages counted once. It is read from /proc, so this needs Linux.
"""

import argparse
import contextlib
import json
import platform
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

WORDS = """
    the a my your old new red small quiet friendly baker teacher child river garden window letter train
    market mountain sees finds brings paints follows remembers opens near behind without today tomorrow
    slowly again der die das ein mein alte neue kleine Bäcker Lehrerin Kind Fluss Garten Fenster Brief Zug
    sieht findet bringt malt öffnet neben hinter ohne heute morgen langsam wieder
"""
SAMPLE_SECONDS = 0.25


def write_rows(path: Path, count: int) -> None:
    draw, words = random.Random(0), WORDS.split()

    def sentence() -> str:
        return " ".join(draw.choices(words, k=draw.randint(4, 16)))

    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            print(json.dumps({"prompt": f"{number}. {sentence()}", "response": sentence()}), file=file)


def anonymous_bytes(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            pages = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += sum(int(size) << 10 for size in re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", pages))
    return total


def prepare(config: Path) -> tuple[float, float]:
    """The seconds and the peak gigabytes of one whole command, start-up included."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen([sys.executable, "-m", "dstrain", "prepare", str(config)], stdout=sys.stderr)
    while process.poll() is None:
        peak = max(peak, anonymous_bytes(process.pid))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SAMPLE_SECONDS)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - start, peak / 1e9


def measure(folder: Path, rows: int, model: str) -> dict[str, float]:
    write_rows(data := folder / "rows.jsonl", rows)
    settings = {
        "output": str(folder / "run"),
        "model": {"name": model, "init": "random"},  # random, so that no download of weights is timed
        "data": {"train": str(data), "cache_dir": str(folder / "cache")},
    }
    (config := folder / "config.yaml").write_text(json.dumps(settings))
    cold_seconds, peak_gb = prepare(config)
    return {
        "rows": rows,
        "file_mb": round(data.stat().st_size / 1e6),
        "cache_mb": round(sum(path.stat().st_size for path in folder.glob("cache/tokens/*/*")) / 1e6),
        "first_start_s": round(cold_seconds, 1),
        "peak_anonymous_gb": round(peak_gb, 2),
        "second_start_s": round(prepare(config)[0], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000])
    parser.add_argument("--model", default="FacebookAI/xlm-roberta-base")
    arguments = parser.parse_args()
    results = []
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(Path(folder), rows, arguments.model))
    report = {
        "machine": f"{len(psutil.Process().cpu_affinity())} cores, {platform.machine()}",
        "python": platform.python_version(),
        "model": arguments.model,
        "results": results,
        "time_growth": round(results[1]["first_start_s"] / results[0]["first_start_s"], 1),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
