"""The checks of a run that need no ranks and no weights' values, for `train`, `submit` and `preview`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from dstrain.config.schema import Config, ModelConfig
from dstrain.engine.ds_config import DeepSpeedConfig, read_ds_config
from dstrain.errors import UserError
from dstrain.models.autoregressive import AutoregressiveNetwork
from dstrain.models.hf.weight_files import WeightFiles
from dstrain.models.meta_model import MetaModel
from dstrain.runs.base_model import base_files, base_meta_model
from dstrain.runs.folder import RunFolder
from dstrain.runs.record import RunRecord, changes_error
from dstrain.runs.recovery import refuse_to_start_over
from dstrain.runs.retention import latest_record
from dstrain.training.best_metric import check_best_metric, score_basis
from dstrain.training.loading import check_options
from dstrain.training.spec import RunSpec, build_run_spec
from dstrain.training.validation_rows import check_rows

OpenFiles = Callable[[ModelConfig], WeightFiles | None]
"""Opens the base model's weight files, or returns None to check without them."""


@dataclass(frozen=True)
class CheckedRun:
    """A run whose settings fit its model and its data."""

    spec: RunSpec
    ds_config: DeepSpeedConfig
    meta_model: MetaModel
    record: RunRecord


def checked_run(
    config: Config,
    precision: str,
    spec: RunSpec | None = None,
    meta_model: MetaModel | None = None,
    open_files: OpenFiles = base_files,
) -> CheckedRun:
    """Build a run on the meta device, and raise `UserError` for what it could not train with.

    Args:
        config: The run's config.
        precision: `bf16` or `fp32`.
        spec: A `RunSpec` already built from `config`. By default one is built, which tokenises the data.
        meta_model: A `MetaModel` to share with other runs. By default one is built from the base model.
        open_files: By default the weight files are downloaded, if need be.
    """
    read_ds_config(config.deepspeed, config.train, precision)  # refused before the data is tokenised
    spec = spec or build_run_spec(config)
    check_best_metric(spec)
    if spec.valid:
        check_rows(spec.config, spec.method, spec.valid)
    ds_config, files = spec.ds_config(precision), open_files(config.model)
    meta_model = meta_model or base_meta_model(config, spec.method, files)
    network, exported = meta_model.network, spec.method.architecture.config
    check_options(config.train, network, precision)
    if config.model.trim_vocab and isinstance(network, AutoregressiveNetwork) and not network.packs:
        network.trim_vocabulary(spec.used_ids())  # which the plain path refuses before it changes anything
    trained = {name for name, weight in network.weights().items() if weight.requires_grad}
    needs_base = config.model.trim_vocab or trained != set(meta_model.weights.shapes)
    if needs_base and network.model.config.vocab_size > exported.vocab_size:
        raise UserError("The method adds tokens, so it must train every weight: no adapter, no trimming.")
    exported.vocab_size = network.model.config.vocab_size
    record = spec.record(precision, files.fingerprint if files else None, needs_base)
    record.score_basis = score_basis(spec)
    return CheckedRun(spec, ds_config, meta_model, record)


def resumed(run: CheckedRun, saved: RunRecord, accept_changes: bool) -> tuple[CheckedRun, list[str]]:
    """Return the run as it goes on from `saved`, and its changes, which raise without `accept_changes`."""
    if run.spec.method.architecture.diffusion:
        run.record.check_same_denoiser(saved)
    run = _with_router_loss_weight(run, saved)
    if (changes := run.record.changes_since(saved)) and not accept_changes:
        raise changes_error(changes, run.spec.config.output)
    return run, changes


def check_output(run: CheckedRun, accept_changes: bool) -> None:
    """Refuse an output folder in which the run could neither begin nor go on. This writes nothing."""
    folder = RunFolder(Path(run.spec.config.output).expanduser())
    folder.check_place()
    if not folder.checkpoint_steps():
        refuse_to_start_over(folder)
    elif saved := latest_record(folder):  # the job itself recovers from a damaged checkpoint
        if run.record.base is None and run.spec.config.model.init != "random":  # the files were not opened
            run = replace(run, record=run.record.model_copy(update={"base": saved.base}))
        resumed(run, saved, accept_changes)


def for_expert(run: CheckedRun, spec: RunSpec) -> CheckedRun:
    """Return the run of one expert, given the checked run over the data of all."""
    return replace(
        run, spec=spec, record=spec.record(run.record.precision, run.record.base, run.record.needs_base)
    )


def _with_router_loss_weight(run: CheckedRun, saved: RunRecord) -> CheckedRun:
    """Go on with the run's own weight, unless the config gives one. Early runs had no router's loss."""
    config = run.spec.config
    if config.train.router_loss_weight is not None or not run.meta_model.network.routing.has_loss:
        return run
    weight = {"router_loss_weight": saved.config["train"].get("router_loss_weight", 0.0)}
    config = config.model_copy(update={"train": config.train.model_copy(update=weight)})
    values = run.record.config | {"train": run.record.config["train"] | weight}
    record = run.record.model_copy(update={"config": values})
    return replace(run, spec=replace(run.spec, config=config), record=record)
