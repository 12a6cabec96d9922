"""Does `dstrain lm-eval` give the scores of the harness's own `hf` model, and is it as fast?

    python benchmarks/harness.py DATA
    python benchmarks/harness.py DATA --diffusion MODEL

DATA has copa_en/, tatoeba_de_en/ and scitldr/, as JSON Lines with a prompt and a response. They become a
multiple-choice, a generation and a perplexity task. Each contender is a whole command in a fresh process, in
fp32, offline, with the same threads and allocator settings. With --diffusion, dstrain runs alone on MODEL.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import yaml
from measuring import ALLOCATOR, dstrain_command, machine, read_lines, run_measured

from dstrain.inference.harness.results import scores_in
from dstrain.models.hf.hub import fetch_metadata, fetch_weights

TASKS = {
    "local_copa": {
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{prompt}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "num_fewshot": 1,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "local_tatoeba": {
        "output_type": "generate_until",
        "doc_to_text": "German: {{prompt}}\nEnglish:",
        "doc_to_target": "response",
        "num_fewshot": 1,
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 32},
        "filter_list": [
            {"name": "none", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}
        ],
        "metric_list": [{"metric": "exact_match"}, {"metric": "chrf"}],
    },
    "local_scitldr": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "prompt",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
}
FILES = {
    "local_copa": {"test": "copa_en/val.jsonl", "train": "copa_en/train.jsonl"},
    "local_tatoeba": {"test": "tatoeba_de_en/test.jsonl", "train": "tatoeba_de_en/valid.jsonl"},
    "local_scitldr": {"test": "scitldr/test.jsonl"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, nargs=3, help="of each task: 60 40 10, or with --diffusion 6 3 2")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 16, 64], help="of the harness")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--diffusion", metavar="MODEL", help="run the tasks on this model instead")
    parser.add_argument("--draws", type=int, default=4, help="with --diffusion")
    options = parser.parse_args()

    model = options.diffusion or options.model
    if not Path(model).is_dir():
        fetch_metadata(model), fetch_weights(model)
    rows = dict(zip(TASKS, options.rows or ([6, 3, 2] if options.diffusion else [60, 40, 10]), strict=True))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_tasks(options.data, folder, rows)
        names = ",".join(TASKS)
        ours = dstrain_command("lm-eval", model, "--tasks", names, "--include-path", folder, "--ranks", 1)
        commands = {"dstrain": [*ours, "--precision", "fp32", "--draws", str(options.draws), "--output"]}
        for size in () if options.diffusion else options.batch_sizes:
            peer = [sys.executable, "-m", "lm_eval", "run", "--model", "hf", "--device", device()]
            peer += ["--model_args", f"pretrained={model},dtype=float32", "--batch_size", str(size)]
            commands[f"hf, batch {size}"] = [
                *peer,
                "--tasks",
                names,
                "--include_path",
                scratch,
                "--output_path",
            ]
        measured = {name: measure(command, folder, options.threads) for name, command in commands.items()}
    print(json.dumps({"machine": machine(), "rows": rows, **measured, **verdict(measured)}, indent=2))


def write_tasks(data: Path, folder: Path, rows: dict[str, int]) -> None:
    for name, config in TASKS.items():
        files = {split: str(folder / f"{name}-{split}.jsonl") for split in FILES[name]}
        for split, source in FILES[name].items():
            kept = read_lines(data / source)[: rows[name] if split == "test" else None]
            for row in filter(lambda row: "choices" in row, kept):
                row["label"] = row["choices"].index(row["response"])
            Path(files[split]).write_text("".join(json.dumps(row) + "\n" for row in kept))
        splits = {"test_split": "test"} | ({"fewshot_split": "train"} if "train" in files else {})
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": files}, **splits}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **source, **config}))


def device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def measure(command: list[str], folder: Path, threads: int) -> dict:
    """Run a command that lacks only its results file, with a cache of data sets of its own."""
    own = Path(tempfile.mkdtemp(dir=folder))
    variables = {
        "OMP_NUM_THREADS": str(threads),
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(own / "cache"),
    }
    started = time.perf_counter()
    memory = run_measured([*command, str(own / "results.json")], own / "log", ALLOCATOR | variables)
    seconds = time.perf_counter() - started
    [results] = own.glob("results*.json")  # the harness adds the date to the name
    scores = scores_in(json.loads(results.read_text()))
    return {"seconds": round(seconds, 1), "peak GiB": round(memory, 2), "scores": scores}


def verdict(measured: dict[str, dict]) -> dict:
    ours, *peers = measured.values()
    if not peers:
        return {}
    best = min(peers, key=lambda peer: peer["seconds"])
    pairs = [
        (ours["scores"][task][key], value)
        for task, own in best["scores"].items()
        for key, value in own.items()
    ]
    return {
        "same scores": all(math.isclose(*pair, rel_tol=1e-4) for pair in pairs),
        "speed-up": round(best["seconds"] / ours["seconds"], 2),
    }


if __name__ == "__main__":
    main()
