"""Take steps on real ranks, and count their collectives where they reach PyTorch."""

import math
from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist

from dstrain.config.loading import load_config
from dstrain.training.dry_run import dry_loop
from dstrain.training.spec import build_run_spec

STEPS = 3


@contextmanager
def recording(*names):
    """Yields, for each call: the elements and the type of its whole tensor, and the ranks that take part."""
    name, calls = next(filter(vars(dist).__contains__, names)), []
    collective = getattr(dist, name)

    def record(output, given, *arguments, **options):
        whole, part = sorted((output, given), key=lambda tensor: -tensor.numel())
        calls.append((whole.numel(), str(whole.dtype), whole.numel() // part.numel()))
        return collective(output, given, *arguments, **options)

    with mock.patch.object(dist, name, record):
        yield calls


def gathers():
    return recording("all_gather_single", "all_gather_into_tensor")


def loop_of(config, ranks):
    ranks.connect()
    spec = build_run_spec(config := load_config(config))
    return dry_loop(spec, spec.meta_model(), ranks, STEPS)


def count(ranks, config):
    loop = loop_of(config, ranks)
    train_module, steps = loop.train_module, []
    update, marks = train_module.engine.step, []

    def marked_update(lr):
        marks.append(len(gathered))
        return update(lr)

    train_module.engine.step = marked_update
    for step in range(1, STEPS + 1):
        examples = loop.spec.step_source(step)
        with gathers() as gathered, recording("reduce_scatter_single", "reduce_scatter_tensor") as reduced:
            metrics, _ = loop.take_step(step)
        seen = {
            "gathers": gathered[: marks[-1]],
            "after the update": gathered[marks[-1] :],
            "reduced": reduced,
        }
        steps.append(metrics | seen | {"micro-batches": len(train_module.micro_batches(examples, step))})
    weights = sum(math.prod(weight.ds_shape) for weight in train_module.network.parameters())
    train_module.engine.close()
    return {"steps": steps, "weights": weights}


def count_each(ranks, configs):
    return {name: count(ranks, config) for name, config in configs.items()}
