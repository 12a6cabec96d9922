"""Say whether a job fits, and what it will cost."""

import glob
import logging
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from dstrain.cluster import rank
from dstrain.cluster.local import run_local_ranks
from dstrain.cluster.ranks import Ranks
from dstrain.cluster.site import Site
from dstrain.config.loading import ConfigSource, load_config
from dstrain.config.schema import Config
from dstrain.errors import UserError
from dstrain.planning.duration import Rates
from dstrain.planning.job import GIB, Cluster, Job
from dstrain.planning.memory import RUNTIME_BYTES, estimate_memory, fits
from dstrain.planning.remedies import remedies
from dstrain.planning.stand_ins import Lengths
from dstrain.planning.verdict import Plan, Rehearsal, plan_of
from dstrain.planning.workload import workload_of

log = logging.getLogger(__name__)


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
    made_up = synthetic or prompt_tokens or response_tokens or not _data_is_here(loaded)
    lengths = Lengths(prompt_tokens, response_tokens) if made_up else None
    with workload_of(loaded, cluster.ranks, lengths) as workload:
        job = Job.of(workload, cluster)
    result = plan_of(job, loaded.model.name, Rates.assumed(cluster, tflops, bandwidth))
    return _rehearsed(result, job, loaded, lengths) if rehearse else result


def _data_is_here(config: Config) -> bool:
    paths = [Path(source.path).expanduser() for source in config.data.train]
    return all(path.exists() or any(glob.iglob(str(path), recursive=True)) for path in paths)  # noqa: PTH207


def _rehearsed(result: Plan, job: Job, config: Config, lengths: Lengths | None) -> Plan:
    """The plan with a measured peak, which then decides whether the job fits."""
    cluster, memory = job.cluster, estimate_memory(job)
    device = "cuda" if cluster.device == "cuda" and torch.cuda.is_available() else "cpu"
    predicted = memory.total
    if device != cluster.device:
        predicted += memory.offloaded + RUNTIME_BYTES[device] - RUNTIME_BYTES[cluster.device]
        predicted -= memory.parts["allocator"]  # a stand-in gives freed memory back at once
    here = torch.cuda.get_device_properties(0).total_memory if device == "cuda" else None
    advice = "Rehearse on a larger device, or with a lower train.micro_batch_tokens."
    if device == "cpu" and predicted > (free := psutil.virtual_memory().available):
        problem = (
            f"It needs about {predicted / GIB:.1f} GiB, and this machine has {free / GIB:.1f} free. {advice}"
        )
        return replace(result, rehearsal=Rehearsal(device, predicted, problem=problem))

    log.info(f"Rehearsing rank 0 of {cluster.ranks} on this machine's {'GPU' if here else 'CPU'}.")
    values = load_config(config, [f"train.precision={job.precision}"]).anchored().model_dump(mode="json")
    arguments = {"config": values, "size": cluster.ranks, "device": cluster.device}
    arguments["lengths"] = lengths and asdict(lengths)
    peak = run_local_ranks(rank.Job(f"{__name__}:rehearse_on_rank", arguments), 1)
    rehearsal = Rehearsal(device, predicted, peak, None if peak else f"It ran out of memory. {advice}")
    if not peak and (here or 0) < 0.98 * cluster.rank_bytes:  # a card shows a little less than its label
        return replace(result, rehearsal=rehearsal)

    unforeseen = peak - predicted if peak else max(0, cluster.rank_bytes - memory.total) + 1
    corrected = replace(job, cluster=replace(cluster, rank_bytes=cluster.rank_bytes - unforeseen))
    verdict = fits(corrected)
    return replace(result, rehearsal=rehearsal, fits=verdict, remedies=[] if verdict else remedies(corrected))


def rehearse_on_rank(
    ranks: Ranks, config: dict[str, Any], size: int, device: str, lengths: dict[str, Any] | None
) -> int | None:
    """None if the device is too small."""
    from dstrain.planning.rehearsal import rehearse

    if device == "cpu":
        ranks.device = torch.device("cpu")
    logging.getLogger("dstrain").setLevel(logging.ERROR)  # planning has said it all
    with workload_of(Config.parse(config), size, Lengths(**lengths) if lengths else None) as workload:
        try:
            return rehearse(workload, size, device, ranks)
        except torch.OutOfMemoryError:
            return None
