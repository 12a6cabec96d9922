"""One rank's part in `dstrain bench`: load the run, try each size of micro-batch, and keep the best."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from dstrain.cluster.memory import keeping_freed_memory
from dstrain.cluster.output import diverted_to, show_messages
from dstrain.cluster.ranks import Ranks
from dstrain.config.loading import load_config
from dstrain.config.schema import Config
from dstrain.errors import DstrainError
from dstrain.planning.duration import Rates
from dstrain.planning.job import Cluster, Job
from dstrain.planning.memory import fits
from dstrain.planning.page import verdict
from dstrain.planning.stand_ins import Lengths, made_up_blueprint, made_up_course
from dstrain.planning.verdict import plan_of
from dstrain.planning.workload import sampled_workload
from dstrain.storage.tensors import DTYPES
from dstrain.timing.hardware import describe_hardware, describe_versions, matmul_rate
from dstrain.timing.trial import Trial, Trials
from dstrain.training.dry_run import dry_loop
from dstrain.training.setup import Course, base_blueprint, base_files, choose_precision, plan_course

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


def run_benchmark(
    config: Config,
    lengths: Lengths | None,
    ranks: Ranks,
    sizes: list[int],
    warmup: int,
    steps: int,
    trace: str | None = None,
) -> Benchmark:
    precision = choose_precision(config.train.precision, ranks.device)
    config = load_config(config, [f"train.precision={precision}"])
    source = (
        made_up_course(config, lengths, whole_steps=True) if lengths else nullcontext(plan_course(config))
    )
    with source as course, ranks.watchdog.expecting_progress(config.train.timeout_minutes):
        steps += -steps % course.method.period
        ranks.connect(config.train.timeout_minutes)
        with _without_chatter():
            trials, watched = _sweep(course, lengths is not None, ranks, sizes, warmup, steps)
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
    course: Course, made_up: bool, ranks: Ranks, sizes: list[int], warmup: int, steps: int
) -> tuple[list[Trial], Trials]:
    """From the smallest size up, for as long as memory lasts."""
    cluster, model = _cluster(ranks), course.config.model
    # A CPU's kernel kills without a word, and a rank that has run out cannot rejoin the others.
    if ranks.device.type == "cpu" or (ranks.size > 1 and len(sizes) > 1):
        held = ranks.from_main(lambda: [size for size in sizes if fits(_job(course, cluster, size))])
        if not held and ranks.device.type == "cpu":
            raise DstrainError(_advice(course, cluster, sizes[0]))
        sizes = sizes[: max(1, len(held))]
    blueprint = (
        made_up_blueprint(course)
        if made_up
        else base_blueprint(course.config, course.method, base_files(model))
    )
    trials: list[Trial] = []
    try:
        watched = Trials(dry_loop(course, blueprint, ranks, warmup + steps))
        with keeping_freed_memory(ranks.device.type):
            for size in sizes:
                trials.append(watched.run(size, warmup, steps))
                log.info(f"train.micro_batch_tokens={size}: {trials[-1].tokens_per_s:,.0f} tokens/s")
    except torch.OutOfMemoryError:
        if ranks.size > 1 or not trials:
            advice = _advice(course, cluster, sizes[len(trials)])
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


def _job(course: Course, cluster: Cluster, size: int) -> Job:
    sized = replace(course, config=load_config(course.config, [f"train.micro_batch_tokens={size}"]))
    return Job.of(sampled_workload(sized, cluster.ranks), cluster)


def _advice(course: Course, cluster: Cluster, size: int) -> str:
    plan = plan_of(_job(course, cluster, size), course.config.model.name, Rates.assumed(cluster))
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
