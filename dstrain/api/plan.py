"""Say whether a job fits, and what it will cost."""

import glob
from collections.abc import Iterable
from pathlib import Path

from dstrain.config.loading import ConfigSource, load_config
from dstrain.config.schema import Config
from dstrain.errors import UserError
from dstrain.planning.duration import Rates
from dstrain.planning.job import Cluster, PlannedJob
from dstrain.planning.rehearsal import with_rehearsal
from dstrain.planning.result import Plan, plan_of
from dstrain.planning.synthetic import SyntheticLengths
from dstrain.planning.workload import workload_of
from dstrain.scheduler.site import Site


def plan(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    *,
    site: Site | None = None,
    rehearse: bool = False,
    synthetic: bool = False,
    prompt_tokens: int | None = None,
    response_tokens: int | None = None,
    tflops: float | None = None,
    bandwidth: float | None = None,
) -> Plan:
    """Plan as `dstrain plan` does. The data is read if it is on this machine, unless lengths are given."""
    loaded, cluster = load_config(config, overrides), Cluster.of(site or Site())
    if 0 in (tflops, bandwidth):
        raise UserError("--tflops and --bandwidth must be above 0.")
    synthetic = bool(synthetic or prompt_tokens or response_tokens or not _data_is_here(loaded))
    lengths = SyntheticLengths(prompt_tokens, response_tokens) if synthetic else None
    with workload_of(loaded, cluster.ranks, lengths) as workload:
        job = PlannedJob.of(workload, cluster)
    result = plan_of(job, loaded.model.name, Rates.assumed(cluster, tflops, bandwidth))
    return with_rehearsal(result, job, loaded, lengths) if rehearse else result


def _data_is_here(config: Config) -> bool:
    paths = [Path(source.path).expanduser() for source in config.data.train]
    return all(path.exists() or any(glob.iglob(str(path), recursive=True)) for path in paths)  # noqa: PTH207
