"""What does a micro-batch of the XXL recipe cost the host?

    python benchmarks/host_time.py

This process is rank 0 of 64, whose collectives move nothing. The model has XXL's 48 layers and the
proportions of its weights, but is 64 wide and gets one short example, so that its arithmetic takes next to
no time and all that is left is Python's. The buffers are sized to its layers as they would be to XXL's,
and attention and dropout are one call each, as on a GPU.
"""

import argparse
import json
import math
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from measuring import machine
from torch.testing._internal.distributed.fake_pg import FakeStore

from dstrain import recipes
from dstrain.config.loading import load_config
from dstrain.distributed.console import redirected_output
from dstrain.distributed.identity import Identity
from dstrain.distributed.ranks import Ranks
from dstrain.distributed.signals import Signals
from dstrain.distributed.watchdog import Watchdog
from dstrain.planning.fake_ops import fake_fused_ops
from dstrain.planning.synthetic import SyntheticLengths, synthetic_meta_model, synthetic_spec
from dstrain.training.dry_run import dry_loop

RANKS, NARROWER = 64, 64
WARM_UP = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, redirected_output(Path(os.devnull)):
        config = load_config(narrow_recipe(Path(scratch)), options.overrides)
        with synthetic_spec(config, SyntheticLengths(3, 2), whole_steps=True) as spec, fake_fused_ops("cuda"):
            result = measure(dry_loop(spec, synthetic_meta_model(spec), rank_0(), 99), options.steps)
    print(json.dumps({"machine": machine(), **result}))


def narrow_recipe(folder: Path):
    recipe = load_config("diffusion-xlmr-xxl")
    sizes = recipes.architecture(recipe.model.name)
    sizes |= {key: sizes[key] // NARROWER for key in ("hidden_size", "intermediate_size", "vocab_size")}
    (folder / "config.json").write_text(json.dumps(sizes | {"num_attention_heads": 2}))
    layer = 12 * sizes["hidden_size"] ** 2
    zero = {"stage": 3, "overlap_comm": True, "stage3_max_reuse_distance": 0, "reduce_bucket_size": layer}
    zero |= {"stage3_prefetch_bucket_size": layer, "stage3_max_live_parameters": 3 * layer}
    (folder / "zero3.json").write_text(json.dumps({"zero_optimization": zero}))
    overrides = [f"model.name={folder}", f"deepspeed={folder / 'zero3.json'}", f"train.batch_size={RANKS}"]
    return load_config(recipe, [*overrides, "train.precision=fp32", "data.max_length=16"])


def rank_0() -> Ranks:
    os.environ.update(RANK="0", WORLD_SIZE=str(RANKS), LOCAL_RANK="0")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    store = dist.HashStore()
    ranks = Ranks(Identity(0, RANKS, 0), store, Signals(), Watchdog(0, store, print))
    ranks.device = torch.device("cpu")
    return ranks


def counting(gather, sizes: list[int]):
    def counted(group, whole, *rest):
        sizes.append(whole.numel())
        return gather(group, whole, *rest)

    return counted


def measure(loop, steps: int) -> dict[str, float]:
    train_module, seconds, gathered = loop.train_module, [], []
    train_module.network.model.get_input_embeddings().sparse = False  # as on a GPU
    process_group = type(dist.group.WORLD)
    for name in filter(vars(process_group).__contains__, ("_allgather_base", "all_gather_single")):
        setattr(process_group, name, counting(getattr(process_group, name), gathered))
    for step in range(1, WARM_UP + steps + 1):
        examples = loop.step_source(step)
        gathered.clear()
        started = time.thread_time()
        train_module.accumulate(examples, step)
        seconds.append(time.thread_time() - started)
        gathers, elements = len(gathered), sum(gathered)
        train_module.engine.step(0.0)
    weights = sum(math.prod(weight.ds_shape) for weight in train_module.network.model.parameters())
    return {
        "seconds": round(statistics.median(seconds[WARM_UP:]), 3),
        "gathers": gathers,
        "gathered / weights": round(elements / weights, 2),
    }


if __name__ == "__main__":
    main()
