"""Ways to train on real DeepSpeed without paying for a new process every time."""

import os
import subprocess
import sys
from dataclasses import asdict
from functools import cache
from unittest import mock

import torch.distributed as dist

from dstrain.config.loading import load_config
from dstrain.config.schema import Config
from dstrain.distributed.identity import Identity
from dstrain.distributed.launch import run_job
from dstrain.distributed.ranks import Ranks
from dstrain.distributed.signals import Signals
from dstrain.distributed.watchdog import Watchdog
from dstrain.distributed.worker import Job
from dstrain.training.outcome import Outcome
from dstrain.training.trainer import Trainer

DSTRAIN = [sys.executable, "-m", "dstrain"]


def dstrain(*arguments, **options):
    """Run the command as a user would."""
    return subprocess.run(
        [*DSTRAIN, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )


def train_here(config, *overrides, accept_changes=False):
    """Train on one rank, which is the test's own process."""
    with mock.patch.dict(os.environ):
        return Trainer(load_config(config, overrides).anchored(), only_rank()).run(accept_changes)


def train_each(configs, ranks):
    """Train one config after another, in a single launch of `ranks` processes."""
    values = [load_config(config).anchored().model_dump(mode="json") for config in configs]
    return [
        Outcome(**outcome) for outcome in run_job(Job(f"{__name__}:on_each_rank", {"configs": values}), ranks)
    ]


def on_each_rank(ranks, configs):
    return [asdict(Trainer(Config.parse(config), ranks).run(accept_changes=False)) for config in configs]


@cache
def only_rank():
    store = dist.HashStore()
    return Ranks(Identity(0, 1, 0), store, Signals(), Watchdog(0, store, report=print))
