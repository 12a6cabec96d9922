"""Is a step of SmolLM2-135M as a diffusion model faster than dllm's, with full attention and in blocks?

    python benchmarks/adaptation_speed.py TRAIN.jsonl DLLM_CHECKOUT [--batch-size 32 --micro-batches 16 8 4]

Both get the same DeepSpeed config, allocator settings and examples, end-token padding included. dllm pads a
micro-batch to its longest example. Each step's examples are sorted by length for it, so smaller micro-batches
have less padding. Each contender runs in a process of its own, and its first step is not timed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from diffusion_speed import figures, time_dstrain
from measuring import ALLOCATOR, machine, read_lines, run_measured

from dstrain.config.loading import dump_config, load_config

RECIPES = {"full": "diffusion-smollm2", "blocks": "block-diffusion-smollm2"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("dllm", type=Path, help="a checkout of github.com/ZHZisZZ/dllm")
    parser.add_argument("--set", nargs="*", default=[], help="settings to change in the recipes")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[16, 8, 4], help="for dllm")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    options = parser.parse_args()
    results = {name: compare(RECIPES[name], options) for name in options.only}
    print(json.dumps({"machine": machine(), **results}, indent=2))


def compare(recipe: str, options: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        settings = [f"output={scratch / 'peer'}", f"data.train={options.data}", "data.valid=null"]
        settings += [f"train.steps={options.steps}", f"train.batch_size={options.batch_size}", *options.set]
        (config := scratch / "config.yaml").write_text(dump_config(load_config(recipe, settings)))
        ours = time_dstrain(config, scratch / "dstrain")
        peers = {f"dllm, {size}": time_peer(config, size, options.dllm) for size in options.micro_batches}
    for peer in peers.values():
        peer["speed-up"] = round(ours["tokens_per_s"] / peer["tokens_per_s"], 2)
    return {"dstrain": ours, **peers}


def time_peer(config: Path, micro_batch: int, dllm: Path) -> dict[str, float]:
    script, steps = Path(__file__).with_name("adaptation_peer.py"), config.with_name("peer.jsonl")
    command = [sys.executable, *map(str, (script, config, micro_batch, steps, dllm.absolute()))]
    peak = run_measured(command, config.with_name("peer.log"), ALLOCATOR)
    return figures(f"dllm {micro_batch}", read_lines(steps), peak)


if __name__ == "__main__":
    main()
