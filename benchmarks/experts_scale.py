"""How long does routing take among many experts, and how much memory does a merge of full models take?

    python benchmarks/experts_scale.py ROWS.jsonl

The experts have random keys, and the merged models are all the same one: neither changes the cost.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import UnbackedMemory, machine

import dstrain
from dstrain.config.experts import EMBEDDER, KEYS
from dstrain.data.reading import read_examples
from dstrain.experts.embedder import Embedder
from dstrain.experts.library import Expert, library_at
from dstrain.experts.retrieval import Router
from dstrain.experts.stored_model import PretrainedBase


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="rows to route")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--experts", type=int, default=300)
    parser.add_argument("--merged", type=int, nargs="+", default=[2, 16])
    options = parser.parse_args()

    pretrained = PretrainedBase.named(options.model)
    sizes = [4 * weight.numel() / 2**20 for weight in pretrained.model.parameters()]
    result = {"machine": machine(), "model_mib": round(sum(sizes)), "largest_tensor_mib": round(max(sizes))}
    with tempfile.TemporaryDirectory() as name:
        for count in options.merged:
            with UnbackedMemory() as memory:
                dstrain.merge(
                    [options.model] * count, f"{name}/{count}", weights=[1] * count, base=options.model
                )
            result[f"merge_of_{count}_adds_mib"] = round((memory.peak - memory.at_start) / 2**20)
        result["routing_seconds"] = routing_seconds(Path(name, "library"), pretrained, options)
    print(json.dumps(result, indent=2))


def routing_seconds(folder: Path, pretrained: PretrainedBase, options: argparse.Namespace) -> list[float]:
    """From reading every expert's keys to the vote, three times."""
    library, embedder = library_at(folder), Embedder(EMBEDDER)
    embedder.join(library, pretrained.base, options.model)
    chance, width = np.random.default_rng(0), embedder(["a"]).shape[1]
    for number in range(options.experts):
        keys = chance.standard_normal((KEYS, width), np.float32)
        with library.admitting(Expert(name=str(number), kind="lora", keys=KEYS), keys) as target:
            target.mkdir()
    examples, times = list(read_examples(options.data)), []
    for _ in range(3):
        started = time.perf_counter()
        Router(library, embedder).route(examples)
        times.append(round(time.perf_counter() - started, 2))
    return times


if __name__ == "__main__":
    main()
