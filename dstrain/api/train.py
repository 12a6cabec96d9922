"""Train one model or a library of experts. Both resume from their last checkpoint."""

from dstrain.config.arguments import checked
from dstrain.config.loading import ConfigSource, Overrides
from dstrain.distributed.launch import reporting_errors_once, run_job
from dstrain.distributed.worker import Job
from dstrain.errors import UserError
from dstrain.experts.outcome import LibraryOutcome
from dstrain.extras import require
from dstrain.preflight.inputs import open_config
from dstrain.training.outcome import Outcome


@checked
def train(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    ranks: int | None = None,
    accept_changes: bool = False,
) -> Outcome:
    """Train a model, or resume its run from the last checkpoint, and export the result.

    The ranks are new processes, unless a launcher such as srun or torchrun has started this process as a
    rank.

    Args:
        config: A YAML file, a bundled recipe's name, or a dict of the same settings. Its `data.train` and
            `data.valid` may be [rows in memory](from-python.md), which are saved in `output`.
        overrides: Settings to change, each as `"section.key=value"` with a YAML value, or a dict such as
            `{"data.train": rows}`.
        ranks: The number of local processes to start. By default one for each GPU, or one without a GPU.
            Under a launcher, leave it out.
        accept_changes: Resume although the config or the data has changed since the last checkpoint.

    Returns:
        An `Outcome`, whose `model` is the exported folder once the run has finished.

    Example:
        >>> outcome = dstrain.train("my.yaml", ["output=runs/short", "train.steps=10"], ranks=2)
        >>> outcome.finished, outcome.step
        (True, 10)
    """
    with open_config(config, overrides, keep=True, on_ranks=True) as loaded:
        with reporting_errors_once():
            if loaded.experts:
                raise UserError(
                    "This config has an `experts` section, so it is for `dstrain experts train`. "
                    "For one model on all of its tasks, set experts=null and another output."
                )
        values = loaded.anchored().model_dump(mode="json")
        job = Job(
            "dstrain.training.trainer:train_on_rank", {"config": values, "accept_changes": accept_changes}
        )
        return Outcome(**run_job(job, ranks))


@checked
def train_experts(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    ranks: int | None = None,
    index: int | None = None,
    stride: int | None = None,
    accept_changes: bool = False,
) -> LibraryOutcome:
    """Train the experts that the library in the config's `output` folder lacks, one for each task.

    Finished experts are skipped, and an interrupted one resumes. One that was trained on other tokens or with
    other settings is refused. This needs the `retrieval` extra.

    Args:
        config: A YAML file, a bundled recipe's name, or a dict of the same settings. Its `data.train` and
            `data.valid` may be [rows in memory](from-python.md), which are saved in `output`.
        overrides: Settings to change, each as `"section.key=value"` with a YAML value, or a dict such as
            `{"data.train": rows}`.
        ranks: The number of local processes to start. By default one for each GPU, or one without a GPU.
            Under a launcher, leave it out.
        index: Train only the config's expert with this index, from 0, as a task of a Slurm job array does.
        stride: With `index`, also train every `stride`-th expert after that one, so that a job array of
            `stride` tasks covers them all.
        accept_changes: Make again the experts that are out of date, and resume an unfinished one although the
            config or the data has changed since its last checkpoint.

    Returns:
        A `LibraryOutcome`, with the names of the experts that were trained, skipped and left unfinished.

    Example:
        >>> outcome = dstrain.train_experts("library.yaml", ["output=runs/new-library"])
        >>> sorted(outcome.trained)
        ['animals', 'colours', 'numbers']
    """
    with open_config(config, overrides, keep=True, on_ranks=True) as loaded:
        with reporting_errors_once():
            require("retrieval", "A library of experts")
            if stride is not None and (index is None or stride < 1):
                raise UserError("--stride must be at least 1, and needs an --index to count from.")
        values = loaded.anchored().model_dump(mode="json")
        arguments = {"config": values, "index": index, "stride": stride, "accept_changes": accept_changes}
        return LibraryOutcome(**run_job(Job("dstrain.experts.trainer:train_on_rank", arguments), ranks))
