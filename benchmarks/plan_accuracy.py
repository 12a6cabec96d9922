"""How close is `dstrain plan` to the memory that a rank really takes?

    python benchmarks/plan_accuracy.py TATOEBA.jsonl DOLLY.jsonl SUPERNI

The XXL recipe is rehearsed as rank 0 of 64. Three smaller runs take real steps on real data.
"""

import argparse
import json
from pathlib import Path

from measuring import machine
from superni import short_tasks

import dstrain
from dstrain.scheduler.site import Site


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pairs", help="short prompts and responses, for XLM-R-base")
    parser.add_argument("instructions", help="longer ones, for SmolLM2-135M")
    parser.add_argument(
        "tasks", type=Path, help="a folder of Super-NaturalInstructions, for bilevel on t5-small"
    )
    parser.add_argument("--xxl-tokens", type=int, default=1024, help="in the rehearsed micro-batch")
    options = parser.parse_args()
    print(json.dumps(machine()))

    tasks = short_tasks(options.tasks, "train", instance_words=100, definition_words=100)
    for model, method, data, batch, ranks in (
        ("FacebookAI/xlm-roberta-base", {"name": "diffusion"}, options.pairs, 32, 1),
        ("HuggingFaceTB/SmolLM2-135M", {"name": "sft"}, options.instructions, 8, 2),
        ("google-t5/t5-small", {"name": "bilevel", "inner_steps": 1}, tasks, 4, 1),
    ):
        config = {"output": "unused", "model": {"name": model}, "method": method}
        config |= {"data": {"train": data, "max_length": 128}, "train": {"batch_size": batch, "steps": 4}}
        planned = dstrain.plan(config, site=Site(gpus_per_node=0, tasks_per_node=ranks)).bytes_per_rank
        report(model, ranks, planned, dstrain.bench(config, ranks=ranks, warmup=1, steps=3)["peak_bytes"])

    smaller, site = [f"train.micro_batch_tokens={options.xxl_tokens}"], Site(nodes=8, gpus_per_node=8)
    plan = dstrain.plan("diffusion-xlmr-xxl", smaller, site=site, rehearse=True)
    if plan.rehearsal.problem:
        raise SystemExit(plan.rehearsal.problem)
    report(plan.model, plan.ranks, plan.rehearsal.predicted_bytes, plan.rehearsal.peak_bytes)


def report(model: str, ranks: int, planned: int, measured: int) -> None:
    sizes = {"planned_gib": round(planned / 2**30, 2), "measured_gib": round(measured / 2**30, 2)}
    print(
        json.dumps({"model": model, "ranks": ranks, **sizes, "error": f"{planned / measured - 1:+.0%}"}),
        flush=True,
    )


if __name__ == "__main__":
    main()
