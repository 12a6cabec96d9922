"""Is dstrain faster than `transformers.Trainer` at the diffusion objective?

    python benchmarks/diffusion_speed.py TRAIN.jsonl

Both get the same DeepSpeed config, the same examples and the same objective. The peer gets dstrain's
allocator settings and the best length grouping there is, so that it has next to no padding, and is tried at
several micro-batch sizes. Each contender runs in a process of its own, and its first step is not timed.

With a checkout of dllm, its `MDLMTrainer` is a second peer, on the same terms.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from measuring import ALLOCATOR, dstrain_command, machine, read_lines, run_measured, tokens_per_second

from dstrain.config.loading import dump_config, load_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="JSON Lines with a prompt and a response")
    parser.add_argument("--model", default="FacebookAI/xlm-roberta-base")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--micro-batches", type=int, nargs="*", default=[32, 64], help="for the peer")
    parser.add_argument("--micro-batch-tokens", type=int, default=4096, help="for dstrain")
    parser.add_argument("--tuned-peer", action="store_true", help=argparse.SUPPRESS)  # now always so
    parser.add_argument("--dllm", type=Path, help="a checkout of github.com/ZHZisZZ/dllm")
    parser.add_argument("--trim-vocab", action="store_true", help="also time dstrain with model.trim_vocab")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        rows = rows_grouped_by_length(options)
        (scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = write_config(scratch, options)
        results = {"dstrain": time_dstrain(config, scratch / "full")}
        if options.trim_vocab:  # on all the data, which decides the size of the vocabulary
            trimmed = (
                "model.trim_vocab=true",
                f"data.train={options.data}",
                f"train.stop_after={options.steps}",
            )
            results["dstrain, trim_vocab"] = time_dstrain(config, scratch / "trimmed", *trimmed)
        kinds = {"Trainer": [], **({"dllm": [str(options.dllm.absolute())]} if options.dllm else {})}
        peers = {
            f"{kind}, {size}": time_peer(config, size, extra)
            for kind, extra in kinds.items()
            for size in options.micro_batches
        }

    summary = {"machine": machine(), **results, **peers}
    if peers:
        best = max(peer["tokens_per_s"] for peer in peers.values())
        summary["speed-up"] = round(results["dstrain"]["tokens_per_s"] / best, 2)
    print(json.dumps(summary, indent=2))


def rows_grouped_by_length(options: argparse.Namespace) -> list[dict]:
    """A batch from the middle of the sorted data to warm up on, then batches from evenly spaced quantiles."""
    from dstrain.models.hf.architecture import load_architecture

    rows = read_lines(options.data)
    encode = load_architecture(options.model).tokenizer.encode
    lengths = [len(ids) for ids in encode([f"{row['prompt']} {row['response']}" for row in rows])]
    ranked = [rows[index] for index in sorted(range(len(rows)), key=lengths.__getitem__)]
    timed, size = options.steps - 1, options.batch_size
    starts = [
        len(rows) // 2 - size,
        *(int((step + 0.5) / timed * (len(rows) - size)) for step in range(timed)),
    ]
    return [row for start in starts for row in ranked[start : start + size]]


def write_config(scratch: Path, options: argparse.Namespace) -> Path:
    values = {
        "output": scratch / "peer",
        "model": {"name": options.model},
        "method": {"name": "diffusion", "length_weight": 0},
        "data": {"train": scratch / "rows.jsonl"},
        "train": {"batch_size": options.batch_size, "micro_batch_tokens": options.micro_batch_tokens},
    }
    (scratch / "config.yaml").write_text(dump_config(load_config(values)))
    return scratch / "config.yaml"


def time_dstrain(config: Path, output: Path, *overrides: str) -> dict[str, float]:
    command = dstrain_command("train", config, f"output={output}", *overrides, "--ranks", 1)
    peak = run_measured(command, output.with_suffix(".log"))
    return figures(output.name, read_lines(output / "metrics.jsonl"), peak)


def time_peer(config: Path, micro_batch: int, extra: list[str]) -> dict[str, float]:
    steps = config.with_name("peer.jsonl")
    command = [
        sys.executable,
        str(Path(__file__).with_name("diffusion_peer.py")),
        str(config),
        str(micro_batch),
        str(steps),
        *extra,
    ]
    peak = run_measured(command, config.with_name("peer.log"), ALLOCATOR)
    return figures(f"peer {micro_batch}", read_lines(steps), peak)


def figures(name: str, steps: list[dict], peak: float) -> dict[str, float]:
    result = {"tokens_per_s": round(tokens_per_second(steps), 1), "peak_gib": round(peak, 2)}
    print(name, result, [round(step["tokens_per_s"]) for step in steps], file=sys.stderr)
    return result


if __name__ == "__main__":
    main()
