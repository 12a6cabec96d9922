"""Build a training loop that writes nothing, for measuring the time and memory of real steps."""

from dataclasses import replace
from pathlib import Path

from dstrain.distributed.devices import choose_precision
from dstrain.distributed.ranks import Ranks
from dstrain.models.meta_model import MetaModel
from dstrain.runs.folder import RunFolder
from dstrain.runs.saver import Saver
from dstrain.training.loading import load_train_module
from dstrain.training.loop import Loop
from dstrain.training.reporter import Reporter
from dstrain.training.schedule import Schedule
from dstrain.training.spec import RunSpec


def dry_loop(spec: RunSpec, meta_model: MetaModel, ranks: Ranks, steps: int) -> Loop:
    """Load the model, and return a `Loop` whose `take_step` may be called for steps 1 to `steps`.

    The learning-rate schedule is lengthened if it has fewer steps. Do not call the loop's `run`, which would
    save checkpoints.
    """
    config, train = spec.config, spec.config.train
    spec = replace(spec, schedule=Schedule(train, max(steps, spec.schedule.steps)))
    precision = choose_precision(train.precision, ranks.device)
    train_module = load_train_module(spec, meta_model, spec.ds_config(precision), None, ranks)
    record = spec.record(precision, base=None, needs_base=False)
    saver = Saver(config.checkpoint, RunFolder(Path(config.output)), record, ranks, train_module.state)
    return Loop(spec, spec.step_source, train_module, saver, Reporter())
