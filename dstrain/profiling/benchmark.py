"""One rank's part in `dstrain bench`: load the run, try each size of micro-batch, and keep the best."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from dstrain.config.loading import load_config
from dstrain.config.schema import Config
from dstrain.distributed.console import diverted_to, show_messages
from dstrain.distributed.devices import choose_precision
from dstrain.distributed.memory import keeping_freed_memory
from dstrain.distributed.ranks import Ranks
from dstrain.errors import DstrainError
from dstrain.planning.duration import Rates
from dstrain.planning.job import Cluster, PlannedJob
from dstrain.planning.memory import fits
from dstrain.planning.result import plan_of
from dstrain.planning.synthetic import SyntheticLengths, synthetic_meta_model, synthetic_spec
from dstrain.planning.text import verdict
from dstrain.planning.workload import sampled_workload
from dstrain.profiling.hardware import describe_hardware, describe_versions, matmul_rate
from dstrain.profiling.trial import Trial, Trials
from dstrain.storage.tensors import DTYPES
from dstrain.training.dry_run import dry_loop
from dstrain.training.spec import RunSpec, build_run_spec

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Benchmark(Trial):
    """The fastest trial, and how it was made."""

    waits_per_step: int
    """Of the host for a GPU. This and `host_seconds_per_step` are from one more step, which is profiled."""
    host_seconds_per_step: float
    mfu: float
    matmul_flops_per_s: float
    """Over all ranks."""
    sweep: list[Trial]
    too_large: list[int]
    """The sizes of micro-batch that memory does not hold."""
    model: str
    method: str
    precision: str
    deepspeed: str
    ranks: int
    steps: int
    synthetic: bool
    hardware: dict[str, Any]
    versions: dict[str, str | None]
    format_version: int = FORMAT_VERSION


def bench_on_rank(
    ranks: Ranks, config: dict[str, Any], lengths: dict[str, Any] | None, **extent: Any
) -> dict[str, Any]:
    """What each rank of `dstrain bench` runs."""
    synthetic = SyntheticLengths(**lengths) if lengths else None
    return asdict(run_benchmark(Config.parse(config), synthetic, ranks, **extent))


def run_benchmark(
    config: Config,
    lengths: SyntheticLengths | None,
    ranks: Ranks,
    sizes: list[int],
    warmup: int,
    steps: int,
    trace: str | None = None,
) -> Benchmark:
    precision = choose_precision(config.train.precision, ranks.device)
    config = load_config(config, [f"train.precision={precision}"])
    source = (
        synthetic_spec(config, lengths, whole_steps=True) if lengths else nullcontext(build_run_spec(config))
    )
    with source as spec, ranks.watchdog.expecting_progress(config.train.timeout_minutes):
        steps += -steps % spec.method.period
        ranks.connect(config.train.timeout_minutes)
        with _without_chatter():
            trials, watched = _sweep(spec, lengths is not None, ranks, sizes, warmup, steps)
            best = ranks.from_main(lambda: max(trials, key=lambda trial: trial.tokens_per_s))
            with keeping_freed_memory(ranks.device.type):
                host = watched.profile(
                    best.micro_batch_tokens, Path(trace) if trace and ranks.is_main else None
                )
            watched.close()
            del watched  # the matrices below need room
        ranks.barrier()  # ranks that share cores must share them here too
        [rate] = ranks.sum([matmul_rate(ranks.device, DTYPES[precision])])
    return Benchmark(
        **vars(best),
        waits_per_step=host.waits,
        host_seconds_per_step=host.seconds,
        mfu=best.flops_per_s / rate,
        matmul_flops_per_s=rate,
        sweep=trials,
        too_large=sizes[len(trials) :],
        model=config.model.name,
        method=config.method.name,
        precision=precision,
        deepspeed=config.deepspeed,
        ranks=ranks.size,
        steps=steps,
        synthetic=lengths is not None,
        hardware=describe_hardware(ranks.device),
        versions=describe_versions(),
    )


def _sweep(
    spec: RunSpec, synthetic: bool, ranks: Ranks, sizes: list[int], warmup: int, steps: int
) -> tuple[list[Trial], Trials]:
    """From the smallest size up, for as long as memory lasts."""
    cluster = _cluster(ranks)
    # A CPU's kernel kills without a word, and a rank that has run out cannot rejoin the others.
    if ranks.device.type == "cpu" or (ranks.size > 1 and len(sizes) > 1):
        held = ranks.from_main(lambda: [size for size in sizes if fits(_job(spec, cluster, size))])
        if not held and ranks.device.type == "cpu":
            raise DstrainError(_advice(spec, cluster, sizes[0]))
        sizes = sizes[: max(1, len(held))]
    meta_model = synthetic_meta_model(spec) if synthetic else spec.meta_model()
    trials: list[Trial] = []
    try:
        watched = Trials(dry_loop(spec, meta_model, ranks, warmup + steps))
        with keeping_freed_memory(ranks.device.type):
            for size in sizes:
                trials.append(watched.run(size, warmup, steps))
                log.info(f"train.micro_batch_tokens={size}: {trials[-1].tokens_per_s:,.0f} tokens/s")
    except torch.OutOfMemoryError:
        if ranks.size > 1 or not trials:
            advice = _advice(spec, cluster, sizes[len(trials)])
            raise DstrainError(f"Rank {ranks.rank} ran out of memory. {advice}") from None
    return trials, watched


def _cluster(ranks: Ranks) -> Cluster:
    hosts = ranks.gather(os.uname().nodename)
    sharers = hosts.count(hosts[0])
    if ranks.device.type == "cuda":
        rank_bytes = torch.cuda.get_device_properties(ranks.device).total_memory
    else:
        rank_bytes = psutil.virtual_memory().total // sharers
    return Cluster(max(1, ranks.size // sharers), sharers, ranks.device.type, rank_bytes)


def _job(spec: RunSpec, cluster: Cluster, size: int) -> PlannedJob:
    sized = replace(spec, config=load_config(spec.config, [f"train.micro_batch_tokens={size}"]))
    return PlannedJob.of(sampled_workload(sized, cluster.ranks), cluster)


def _advice(spec: RunSpec, cluster: Cluster, size: int) -> str:
    plan = plan_of(_job(spec, cluster, size), spec.config.model.name, Rates.assumed(cluster))
    if plan.fits:
        return (
            f"Lower train.micro_batch_tokens from {size}, set train.gradient_checkpointing=true, or see "
            "whether another process holds the device."
        )
    return verdict(plan)


@contextmanager
def _without_chatter() -> Iterator[None]:
    level = logging.getLogger("dstrain").level
    with diverted_to(Path(os.devnull)) as terminal:
        show_messages(level, partial(print, file=terminal))
        try:
            yield
        finally:
            show_messages(level)
