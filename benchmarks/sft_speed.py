"""Is dstrain faster than TRL's `SFTTrainer`, or for T5 than `Seq2SeqTrainer`, at instruction tuning?

    python benchmarks/sft_speed.py DOLLY.jsonl
    python benchmarks/sft_speed.py DOLLY.jsonl --model google-t5/t5-small --peers default grouped:4 grouped:8

All get the same DeepSpeed config and the same tokens, each in a process of its own. A peer's setting is
`default`, or one of `grouped`, `packed` and `padding_free` with its micro-batch size. These have no
gradient checkpointing. Every peer gets the allocator settings that dstrain turns on.

A few steps cannot hold a data set's range of lengths and be well grouped too. So the rows are those of
evenly spaced steps of the whole data set as `group_by_length` orders it. A grouped peer gets them
sorted, and all others get them shuffled. One step warms up, and then an epoch's worth of steps is timed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import ALLOCATOR, dstrain_command, machine, read_lines, run_measured, tokens_per_second

from dstrain.config.loading import dump_config, load_config
from dstrain.training.spec import build_run_spec

SORTED_STEPS = 50
"""`group_by_length` sorts the examples of this many steps at a time."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--micro-batch-tokens", type=int, nargs="*", default=[1024, 4096], help="for dstrain")
    parser.add_argument("--peers", nargs="*", default=["default", "grouped:4", "grouped:8", "packed:2"])
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        config = write_config(Path(scratch), options)
        ours = {f"dstrain, {size}": time_dstrain(config, size) for size in options.micro_batch_tokens}
        peers = {f"peer, {setting}": time_peer(config, setting) for setting in options.peers}
    print(json.dumps({"machine": machine(), **ours, **peers}, indent=2))


def write_config(scratch: Path, options: argparse.Namespace) -> Path:
    values = {
        "output": scratch / "peer",
        "model": {"name": options.model},
        "method": {"name": "sft"},
        "data": {"train": options.data},
        "train": {
            "batch_size": options.batch_size,
            "steps": options.steps + 1,
            "precision": options.precision,
        },
    }
    rows = typical_rows(build_run_spec(load_config(values)), options.steps, options.batch_size)
    (scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = load_config(values, [f"data.train={scratch / 'rows.jsonl'}"])
    (scratch / "config.yaml").write_text(dump_config(config))
    return scratch / "config.yaml"


def typical_rows(spec, steps: int, batch_size: int) -> list[dict[str, str]]:
    corpus, causal = spec.train, spec.method.architecture.family == "causal"
    pool = range(min(len(corpus), SORTED_STEPS * batch_size))
    order = sorted(pool, key=lambda i: len(corpus[i]) if causal else np.sum(~corpus[i].answer))
    starts = [round((step + 0.5) / steps * len(order)) - batch_size // 2 for step in range(steps)]
    examples = [corpus.example(index) for start in starts for index in order[max(start, 0) :][:batch_size]]
    return [{"prompt": example.prompt, "response": example.response} for example in examples]


def time_dstrain(config: Path, micro_batch_tokens: int) -> dict[str, float]:
    output = config.with_name(f"dstrain-{micro_batch_tokens}")
    overrides = (f"output={output}", f"train.micro_batch_tokens={micro_batch_tokens}")
    peak = run_measured(
        dstrain_command("train", config, *overrides, "--ranks", 1), output.with_suffix(".log")
    )
    return figures(output.name, read_lines(output / "metrics.jsonl"), peak)


def time_peer(config: Path, setting: str) -> dict[str, float]:
    steps = config.with_name("peer.jsonl")
    command = [sys.executable, str(Path(__file__).with_name("sft_peer.py")), str(config), setting, str(steps)]
    peak = run_measured(command, config.with_name("peer.log"), ALLOCATOR)
    return figures(setting, read_lines(steps), peak)


def figures(name: str, steps: list[dict], peak: float) -> dict[str, float]:
    result = {"tokens_per_s": round(tokens_per_second(steps), 1), "peak_gib": round(peak, 2)}
    print(name, result, [(step["tokens"], round(step["tokens_per_s"])) for step in steps], file=sys.stderr)
    return result


if __name__ == "__main__":
    main()
