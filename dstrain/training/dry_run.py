"""The training loop of a run that is only measured, and so writes nothing."""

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
    """Call its `take_step` for up to `steps` steps. Only `run` would save or report."""
    config, train = spec.config, spec.config.train
    spec = replace(spec, schedule=Schedule(train, max(steps, spec.schedule.steps)))
    precision = choose_precision(train.precision, ranks.device)
    train_module = load_train_module(spec, meta_model, spec.ds_config(precision), None, ranks)
    record = spec.record(precision, base=None, needs_base=False)
    saver = Saver(config.checkpoint, RunFolder(Path(config.output)), record, ranks, train_module.state)
    return Loop(spec, spec.step_source, train_module, saver, Reporter())
