"""A method whose import lets `faults` act in each phase of a job."""

import atexit
import os
import time
from collections import Counter
from functools import wraps
from pathlib import Path

from dstrain.checkpoint import writer
from dstrain.data.cache import build
from dstrain.methods.diffusion.method import Diffusion
from dstrain.runs import export
from dstrain.training import trainer
from dstrain.training.train_module import TrainModule
from tests.cluster import faults

METHOD = f"method.name={__name__}:Phased"
_SHARDS_MADE = Counter()


class Phased(Diffusion):
    def before_step(self, examples, step):
        _reach(step)
        return super().before_step(examples, step)


def _reach(moment):
    faults.reach(moment, int(os.environ.get("RANK", 0)))


def _after(owner, name, moment):
    """Reach a moment once the function has done its work, but before anything has been committed."""
    function = getattr(owner, name)

    @wraps(function)
    def reaching(*arguments, **options):
        result = function(*arguments, **options)
        _reach(moment(*arguments) if callable(moment) else moment)
        return result

    setattr(owner, name, reaching)


def _tokenised(builder, shard):
    name = Path(builder.reader.source.path).stem
    with Path("tokenised").open("a") as record:
        print(name, file=record)
    with Path("shards").open("a") as record:
        print(os.environ.get("RANK"), shard.name, file=record)
    _SHARDS_MADE[name] += 1
    return f"tokenising {name}" + f", shard {_SHARDS_MADE[name]}" * (_SHARDS_MADE[name] > 1)


if "TEST_FAULT" in os.environ or ("TEST_FAULTS" in os.environ and "SLURM_JOB_ID" in os.environ):
    _after(build.EntryBuilder, "_check_unchanged", _tokenised)
    _after(trainer, "load_train_module", "loading")
    _after(TrainModule, "eval_losses", "validating")
    _after(writer, "_write_file", "saving")
    _after(export, "write_export", "exporting")
    if os.environ.get("SLURM_PROCID") == "1":  # a slower node, which srun ends once the other rank has left
        atexit.register(time.sleep, 4)
