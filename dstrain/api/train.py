"""Train one model, or a library of experts. Either continues where it stopped."""

from collections.abc import Iterable

from dstrain.config.loading import ConfigSource, load_config
from dstrain.distributed.launch import reporting_errors_once, run_job
from dstrain.distributed.worker import Job
from dstrain.errors import UserError
from dstrain.experts.outcome import LibraryOutcome
from dstrain.extras import require
from dstrain.training.outcome import Outcome


def train(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    *,
    ranks: int | None = None,
    accept_changes: bool = False,
) -> Outcome:
    """Train as `dstrain train` does. `config` is a YAML file, a recipe's name or a mapping.

    The ranks are new processes, unless a launcher such as srun has started this one as a rank.
    """
    with reporting_errors_once():
        values = load_config(config, overrides).anchored().model_dump(mode="json")
        if values["experts"]:
            raise UserError(
                "This config has an `experts` section, so it is for `dstrain experts train`. "
                "For one model on all of its tasks, set experts=null and another output."
            )
    job = Job("dstrain.training.trainer:train_on_rank", {"config": values, "accept_changes": accept_changes})
    return Outcome(**run_job(job, ranks))


def train_experts(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    *,
    ranks: int | None = None,
    index: int | None = None,
    accept_changes: bool = False,
) -> LibraryOutcome:
    """Train the experts that the library at `output` lacks, or only the config's expert number `index`."""
    with reporting_errors_once():
        values = load_config(config, overrides).anchored().model_dump(mode="json")
        require("retrieval", "A library of experts")
    arguments = {"config": values, "index": index, "accept_changes": accept_changes}
    return LibraryOutcome(**run_job(Job("dstrain.experts.trainer:train_on_rank", arguments), ranks))
