"""Is this checkout faster than another?

    python benchmarks/against_release.py OTHER_CHECKOUT [--pairs TATOEBA.jsonl] [--instructions DOLLY.jsonl]

The two take turns at `dstrain bench` on the same steps, in this environment. The figures are medians.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from measuring import dstrain_command, machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--pairs", type=Path, help="short prompts and responses, for XLM-R-base")
    parser.add_argument("--instructions", type=Path, help="longer ones, for SmolLM2-135M and t5-small")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--set", nargs="*", default=[], help="overrides for this checkout alone")
    options = parser.parse_args()
    print(json.dumps(machine()))
    for model, method, data, batch_size in (
        ("FacebookAI/xlm-roberta-base", "diffusion", options.pairs, 64),
        ("HuggingFaceTB/SmolLM2-135M", "sft", options.instructions, 4),
        ("google-t5/t5-small", "sft", options.instructions, 8),
    ):
        if data:
            config = {"output": "unused", "model": {"name": model}, "method": {"name": method}}
            config["data"] = {"train": str(data.absolute()), "max_length": 512 if method != "sft" else 256}
            compare(config | {"train": {"batch_size": batch_size}}, options)


def compare(config: dict, options: argparse.Namespace) -> None:
    sides = {"other": (options.other.absolute(), []), "this": (Path(__file__).parents[1], options.set)}
    runs = [{name: bench(config, *side) for name, side in sides.items()} for _ in range(options.runs)]
    summary = {"model": config["model"]["name"]}
    for name in sides:
        summary[name] = {
            key: round(median(run[name][key] for run in runs), 3) for key in ("tokens_per_s", "mfu")
        } | {
            "peak_gib": round(max(run[name]["peak_bytes"] for run in runs) / 2**30, 2),
            "runs": [round(run[name]["tokens_per_s"], 1) for run in runs],
        }
    summary["speed-up"] = round(summary["this"]["tokens_per_s"] / summary["other"]["tokens_per_s"], 3)
    print(json.dumps(summary), flush=True)


def bench(config: dict, checkout: Path, overrides: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "config.yaml")).write_text(json.dumps(config))
        command = dstrain_command(
            "bench", file, *overrides, "--ranks", 1, "--warmup", 1, "--steps", 3, "--json"
        )
        variables = {**os.environ, "PYTHONPATH": str(checkout)}
        return json.loads(subprocess.check_output(command, cwd=scratch, env=variables))


if __name__ == "__main__":
    main()
