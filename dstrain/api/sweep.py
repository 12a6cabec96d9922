"""Train a run for each combination of settings and each seed."""

from pathlib import Path

from dstrain.config.arguments import check_at_least, checked
from dstrain.config.loading import ConfigSource, Overrides
from dstrain.distributed.identity import launched_identity
from dstrain.distributed.launch import reporting_errors_once
from dstrain.errors import UserError
from dstrain.preflight.inputs import open_config
from dstrain.studies.sweeps.grid import Vary, plan_runs
from dstrain.studies.sweeps.status import SweepStatus
from dstrain.studies.sweeps.training import train_in_turn


@checked
def sweep(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    vary: Vary = (),
    seeds: int = 1,
    ranks: int | None = None,
    accept_changes: bool = False,
) -> SweepStatus:
    """Train every combination and seed, one run after another, in folders below the config's `output`.

    The same call continues the sweep: finished runs are skipped, and an interrupted or failed one resumes.
    A run that fails does not stop the rest. `dstrain.api.submit.submit` queues a sweep on Slurm.

    Args:
        config: A YAML file, a bundled recipe's name, or a dict of the same settings. With an `experts`
            section, each run is a library.
        overrides: Settings to change in every run, as for `dstrain.train`.
        vary: The values of each key, as `{"train.lr": [1e-4, 3e-4]}` or `["train.lr=1e-4,3e-4"]`.
        seeds: The number of runs of each combination. Their `train.seed` counts up from the config's.
        ranks: The number of local processes of a run. By default one for each GPU, or one without a GPU.
        accept_changes: Resume the runs although the config or the data has changed.

    Returns:
        A `SweepStatus`, with the state of each run, and the error of each that failed.

    Example:
        >>> short = ["output=runs/rates", "train.steps=2"]
        >>> result = dstrain.sweep("my.yaml", short, vary={"train.lr": [0.01]})
        >>> result.finished, [run.name for run in result.runs]
        (True, ['train.lr=0.01/seed-0'])
    """
    with reporting_errors_once():
        check_at_least(1, seeds=seeds, ranks=ranks)
        if launched_identity():
            raise UserError(
                "A sweep starts each run's ranks itself, so that one failure does not end the rest. Run it "
                "without a launcher, or as a job array: dstrain submit CONFIG --vary ... --seeds N"
            )
    with open_config(config, overrides, keep=True) as base:
        path = Path(base.anchored().output)
        return train_in_turn(path, plan_runs(base, vary, seeds), ranks, accept_changes)
