"""Measure a large job's peak memory by running its rank 0 alone, with true shards and fake collectives."""

import logging
import os
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from dstrain.config.loading import load_config
from dstrain.config.schema import Config
from dstrain.distributed.console import redirected_output
from dstrain.distributed.identity import Identity
from dstrain.distributed.local import run_local_ranks
from dstrain.distributed.memory import keeping_freed_memory, peak_bytes, return_freed_memory
from dstrain.distributed.ranks import Ranks
from dstrain.distributed.worker import Job
from dstrain.errors import DstrainError
from dstrain.planning.fake_ops import fake_fused_ops, fake_matmuls
from dstrain.planning.job import GIB, PlannedJob
from dstrain.planning.memory import RUNTIME_BYTES, estimate_memory, fits
from dstrain.planning.remedies import remedies
from dstrain.planning.result import Plan, Rehearsal
from dstrain.planning.synthetic import SyntheticLengths, synthetic_meta_model
from dstrain.planning.workload import Workload, workload_of
from dstrain.training.dry_run import dry_loop

log = logging.getLogger(__name__)


def with_rehearsal(result: Plan, job: PlannedJob, config: Config, lengths: SyntheticLengths | None) -> Plan:
    """Rehearse the job in a new process, and return the plan with `fits` and `remedies` corrected by it.

    If this machine is too small to tell, the plan gains only a `Rehearsal` that says so.

    Args:
        result: The plan as estimated.
        job: The job that `result` was estimated from.
        config: The user's config. With synthetic data, `job.config` names temporary files instead.
        lengths: The lengths of synthetic examples, or None to read the config's data.
    """
    cluster, memory = job.cluster, estimate_memory(job)
    device = "cuda" if cluster.device == "cuda" and torch.cuda.is_available() else "cpu"
    predicted = memory.total
    if device != cluster.device:
        predicted += memory.offloaded + RUNTIME_BYTES[device] - RUNTIME_BYTES[cluster.device]
        predicted -= memory.parts["allocator"]  # a CPU that simulates a GPU returns freed memory at once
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
    peak = run_local_ranks(Job(f"{__name__}:rehearse_on_rank", arguments), 1)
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
    """Run `rehearse` in a worker process, on JSON arguments. Returns None if it runs out of memory."""
    if device == "cpu":
        ranks.device = torch.device("cpu")
    logging.getLogger("dstrain").setLevel(logging.ERROR)  # planning has already logged the same messages
    with workload_of(
        Config.parse(config), size, SyntheticLengths(**lengths) if lengths else None
    ) as workload:
        try:
            return rehearse(workload, size, device, ranks)
        except torch.OutOfMemoryError:
            return None


def rehearse(workload: Workload, size: int, device: str, alone: Ranks) -> int:
    """Take two training steps as rank 0 of a larger job, and return this process's peak memory in bytes.

    Args:
        workload: Supplies the run's spec and its fullest micro-batch.
        size: The number of ranks in the real job.
        device: The real job's device, "cpu" or "cuda". A CPU can simulate a GPU.
        alone: The ranks of this one-process launch, not yet connected.
    """
    ranks = _among_absent_ranks(alone, size)
    spec = workload.spec
    # The engine learns the order of the layers in the first pass, and fetches ahead from the second on.
    steps = (1, max(2, spec.method.period))
    with redirected_output(Path(os.devnull)), ExitStack() as stack:
        if ranks.device.type == "cpu":
            stack.enter_context(fake_matmuls())
        if ranks.device.type != device:
            return_freed_memory()  # so that resident memory is that of the living tensors
            stack.enter_context(fake_fused_ops("cuda"))
        loop = dry_loop(spec, synthetic_meta_model(spec), ranks, steps[-1])
        loop.step_source = lambda step: workload.fullest * size
        if device == "cpu":
            stack.enter_context(keeping_freed_memory(device))
        else:
            loop.train_module.network.model.get_input_embeddings().sparse = False
        for step in steps:
            if loop.take_step(step)[0].get("skipped"):
                raise DstrainError("The rehearsal's gradient was not finite, so its optimiser did not run.")
        return peak_bytes(ranks.device)


def _among_absent_ranks(alone: Ranks, size: int) -> Ranks:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ.update(RANK="0", WORLD_SIZE=str(size), LOCAL_RANK="0")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    ranks = Ranks(Identity(0, size, 0), dist.HashStore(), alone.signals, alone.watchdog)
    ranks.device = alone.device
    return ranks
