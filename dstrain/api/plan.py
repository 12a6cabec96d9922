"""Estimate whether a job fits in memory, and how long it will take."""

import glob
from pathlib import Path

from dstrain.config.arguments import check_at_least, checked
from dstrain.config.loading import ConfigSource, Overrides
from dstrain.config.schema import Config
from dstrain.errors import UserError
from dstrain.planning.duration import Rates
from dstrain.planning.job import Cluster, PlannedJob
from dstrain.planning.rehearsal import with_rehearsal
from dstrain.planning.result import Plan, plan_of
from dstrain.planning.synthetic import SyntheticLengths
from dstrain.planning.workload import workload_of
from dstrain.preflight.inputs import open_config
from dstrain.scheduler.site import Site


@checked
def plan(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    site: Site | None = None,
    rehearse: bool = False,
    synthetic: bool = False,
    prompt_tokens: int | None = None,
    response_tokens: int | None = None,
    tflops: float | None = None,
    bandwidth: float | None = None,
) -> Plan:
    """Estimate a job's memory, communication and duration on a cluster, without loading the model's weights.

    The plan uses the config's data if its files are on this machine, and synthetic examples otherwise.

    Args:
        config: A YAML file, a bundled recipe's name, or a dict of the same settings.
        overrides: Settings to change, each as `"section.key=value"` with a YAML value, or a dict such as
            `{"data.train": rows}`.
        site: The cluster's shape, as a `dstrain.scheduler.site.Site`: `nodes`, `gpus_per_node`, `gpu_memory`,
            `tasks_per_node` and `mem`. By default one node with one GPU. No site file is read.
        rehearse: Also run rank 0 alone on this machine, with fake collectives, and measure its peak memory.
        synthetic: Use synthetic examples even if the data is on this machine.
        prompt_tokens: The length of a synthetic prompt. By default all that `data.max_length` leaves. Setting
            it implies `synthetic`.
        response_tokens: The length of a synthetic response. By default `data.max_response_length`, or a
            quarter of `data.max_length`. Setting it implies `synthetic`.
        tflops: The TFLOP/s that a rank sustains. By default 150 on a GPU, and 0.1 on a CPU.
        bandwidth: The GB/s that a rank receives. By default 200 between the GPUs of one node, 50 across
            nodes, and 1 on CPUs.

    Returns:
        A `Plan`. If the job does not fit, its `remedies` list changes that would make it fit.

    Example:
        >>> from dstrain.scheduler.site import Site
        >>> plan = dstrain.plan("my.yaml", site=Site(nodes=2, gpus_per_node=8, gpu_memory=80))
        >>> plan.ranks, plan.precision, plan.fits
        (16, 'bf16', True)
    """
    cluster = Cluster.of(site or Site())
    check_at_least(
        0, prompt_tokens=prompt_tokens, response_tokens=response_tokens, tflops=tflops, bandwidth=bandwidth
    )
    if 0 in (tflops, bandwidth):
        raise UserError("--tflops and --bandwidth must be above 0.")
    with open_config(config, overrides) as loaded:
        synthetic = bool(synthetic or prompt_tokens or response_tokens or not _data_is_here(loaded))
        lengths = SyntheticLengths(prompt_tokens, response_tokens) if synthetic else None
        with workload_of(loaded, cluster.ranks, lengths) as workload:
            job = PlannedJob.of(workload, cluster)
        result = plan_of(job, loaded.model.name, Rates.assumed(cluster, tflops, bandwidth))
        return with_rehearsal(result, job, loaded, lengths) if rehearse else result


def _data_is_here(config: Config) -> bool:
    paths = [Path(source.path).expanduser() for source in config.data.train]
    return all(path.exists() or any(glob.iglob(str(path), recursive=True)) for path in paths)  # noqa: PTH207
