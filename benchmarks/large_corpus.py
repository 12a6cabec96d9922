"""How soon, and in how much memory, does a rank have a step's examples from a corpus of Flan's size?

    python benchmarks/large_corpus.py PAIRS.jsonl FOLDER [--rows 400000000] [--tasks 1800] [--sources 1800]

It writes a synthetic token cache into FOLDER, which takes about 75 bytes a row. The index has all the rows,
in tasks of very different sizes, but each source's rows point to the tokens of the first 3,000 pairs. Every
source has a weight, each task is capped at ten times the mean, and a thousandth is held out. After `dstrain
prepare`, a new process builds the run's spec and record, and takes one step's examples. It has 1,024 open
files at most, and none of the token cache is in the page cache. The same is done for a thousand rows in one
source.
"""

import argparse
import json
import os
import resource
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from measuring import run_measured

POOL_ROWS = 3000
BATCHES = ("train.batch_size=512", "train.batch_tokens=65536")


def write_corpus(folder: Path, rows: int, tasks: int, sources: int, arguments: argparse.Namespace) -> Path:
    """Write the sources' files, and under their keys the entries of many more rows. Returns the config."""
    from dstrain.config.loading import load_config
    from dstrain.data.cache.arrays import BLOCK
    from dstrain.data.cache.build import EntryBuilder
    from dstrain.data.cache.writer import writing_entry
    from dstrain.data.corpus import limits_of
    from dstrain.data.reading import Reader
    from dstrain.training.spec import build_run_spec

    folder.mkdir(parents=True)
    draw, lines = np.random.default_rng(0), arguments.pairs.read_bytes().splitlines(True)[:POOL_ROWS]
    files = [folder / f"{number}.jsonl" for number in range(sources)]
    for file in files:
        file.write_bytes(b"".join(lines))  # large enough for its hash to be remembered
    data = {"train": str(files[0]), "cache_dir": str(folder / "cache")}
    model = {"name": arguments.model, "init": "random"}
    settings = {"output": str(folder / "run"), "model": model, "data": data, "train": {"epochs": 3}}
    spec = build_run_spec(load_config(settings))
    pool, limits = spec.train.portions[0].entry, limits_of(spec.config.data, spec.method.max_length)
    pool_index, arrays = pool.index.copy(), {"ids": pool.ids, "roles": pool.roles, "text": pool.text}
    shutil.rmtree(pool.folder)
    shares = draw.lognormal(0, 1.5, tasks)
    sizes = 100 + draw.multinomial(rows - 100 * tasks, shares / shares.sum())
    data["train"] = [{"path": str(file), "weight": round(draw.uniform(0.5, 2), 2)} for file in files]
    data |= {"max_per_task": 10 * rows // tasks, "valid_fraction": 0.001}
    own_tasks = np.array_split(np.arange(tasks), sources)
    for source, own in zip(load_config(settings).data.sources("train"), own_tasks, strict=True):
        builder = EntryBuilder(Reader(source, "train"), spec.method.layout, limits, folder / "cache")
        with writing_entry(builder.folder, [Path(source.path).name]) as writer:
            for task in own:
                for start in range(0, sizes[task], BLOCK):
                    index = pool_index[draw.integers(POOL_ROWS, size=min(BLOCK, sizes[task] - start))]
                    index["prompt_digest"] = draw.integers(2**64, size=len(index), dtype=np.uint64)
                    writer.add_index(index, [f"task {task}"], [None])
            writer.add_arrays(arrays)
    (config := folder / "config.yaml").write_text(json.dumps(settings))
    return config


def first_step(config: str, batch: str, place: float) -> None:
    """Do what a rank does before its first step, up to the model's weights, and print the seconds."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    launch = time.perf_counter()
    from dstrain.config.loading import load_config
    from dstrain.training.spec import build_run_spec

    start = time.perf_counter()
    spec = build_run_spec(load_config(config, [batch]))
    spec.record("fp32", None, needs_base=False)
    step = max(round(place * spec.schedule.steps), 1)
    examples = spec.step_source(step)
    ready = time.perf_counter()
    for later in range(step + 1, step + 21):
        spec.step_source(later)
    result = {
        "examples": len(spec.train),
        "batch": batch,
        "step": step,
        "step_examples": len(examples),
        "step_tokens": sum(map(len, examples)),
        "import_s": round(start - launch, 1),
        "first_step_s": round(ready - start, 2),
        "resident_mb": round(psutil.Process().memory_info().rss / 1e6),
        "later_step_s": round((time.perf_counter() - ready) / 20, 3),
    }
    print(json.dumps(result))


def evict(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(config: Path, places: list[float]) -> None:
    log, start = config.with_name("log"), time.perf_counter()
    peak = run_measured([sys.executable, "-m", "dstrain", "prepare", str(config)], log)
    seconds = round(time.perf_counter() - start)
    print(
        json.dumps({"config": str(config), "prepare_s": seconds, "peak_mb": round(peak * 1073.7)}), flush=True
    )
    for batch in BATCHES:
        for place in places:
            evict(config.parent)
            code = f"import large_corpus; large_corpus.first_step({str(config)!r}, {batch!r}, {place})"
            paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
            peak = run_measured([sys.executable, "-c", code], log, {"PYTHONPATH": paths})
            result = json.loads(log.read_text().splitlines()[-1])
            print(json.dumps(result | {"peak_mb": round(peak * 1073.7)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=400_000_000)
    parser.add_argument("--tasks", type=int, default=1800)
    parser.add_argument("--sources", type=int, default=1800)
    parser.add_argument("--model", default="FacebookAI/xlm-roberta-base")
    arguments = parser.parse_args()
    sizes = {"small": (1000, 1, 1), "large": (arguments.rows, arguments.tasks, arguments.sources)}
    for name, size in sizes.items():
        config = arguments.folder.absolute() / name / "config.yaml"
        if not config.exists():
            write_corpus(config.parent, *size, arguments)
        measure(config, [0] if name == "small" else [0, 0.5, 1])


if __name__ == "__main__":
    main()
