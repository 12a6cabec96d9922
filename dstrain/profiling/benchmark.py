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
from dstrain.distributed.console import redirected_output, show_messages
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
from dstrain.profiling.trial import Trial, TrialRunner
from dstrain.storage.tensors import DTYPES
from dstrain.training.dry_run import dry_loop
from dstrain.training.spec import RunSpec, build_run_spec

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Benchmark(Trial):
    """The result of `dstrain bench`: the fastest `Trial`, with the other trials and the conditions."""

    waits_per_step: int
    """How often the host waits for the GPU in a step. It is counted in one extra, profiled step."""
    host_seconds_per_step: float
    """The time spent in Python and autograd in that profiled step, without operators or CUDA calls."""
    mfu: float
    """The model FLOPs utilisation, as a fraction: `flops_per_s` over `matmul_flops_per_s`."""
    matmul_flops_per_s: float
    """The best measured rate of square matmuls, summed over all ranks."""
    sweep: list[Trial]
    """Every trial that ran, from the smallest micro-batch up."""
    too_large: list[int]
    """The values of `train.micro_batch_tokens` that did not fit in memory, or were estimated not to."""
    model: str
    """The model's Hub name or folder."""
    method: str
    """The training method's name."""
    precision: str
    """The precision that the steps ran in: "bf16" or "fp32"."""
    deepspeed: str
    """The config's `deepspeed` setting: a preset's name or a path."""
    ranks: int
    """The number of ranks."""
    steps: int
    """The number of timed steps in each trial, rounded up to a multiple of the method's `period`."""
    synthetic: bool
    """Whether the data, the tokenizer and the weights were synthetic."""
    hardware: dict[str, Any]
    """The rank's processor, threads, host memory and GPU, from `describe_hardware`."""
    versions: dict[str, str | None]
    """The versions of Python, CUDA and the main packages, with None for any that is absent."""
    format_version: int = FORMAT_VERSION
    """The version of this result's JSON format."""


def bench_on_rank(
    ranks: Ranks, config: dict[str, Any], lengths: dict[str, Any] | None, **extent: Any
) -> dict[str, Any]:
    """Run `run_benchmark` as one rank of `dstrain bench`, with JSON arguments and a JSON result.

    `extent` holds the `sizes`, `warmup`, `steps` and `trace` arguments.
    """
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
    """Time training steps at each micro-batch size, and profile one more step at the fastest size.

    Args:
        config: The run to measure. Nothing is saved to its output folder.
        lengths: The lengths of synthetic examples, or None to use the config's data and weights.
        ranks: The job's ranks, all of which must make this call.
        sizes: The values of `train.micro_batch_tokens` to try, in rising order.
        warmup: The untimed steps at the start of each trial.
        steps: The timed steps of each trial.
        trace: A file to which rank 0 writes the profiled step, in Chrome's trace format.
    """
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
            del watched  # free its memory for the matmuls below
        ranks.barrier()  # ranks that share cores must also compete for them in the matmuls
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
) -> tuple[list[Trial], TrialRunner]:
    """Run a trial at each size, from the smallest up, until one does not fit in memory."""
    cluster = _cluster(ranks)
    # Estimate first: on a CPU the OOM killer gives no error, and a rank that ran out cannot rejoin the rest.
    if ranks.device.type == "cpu" or (ranks.size > 1 and len(sizes) > 1):
        held = ranks.from_main(lambda: [size for size in sizes if fits(_job(spec, cluster, size))])
        if not held and ranks.device.type == "cpu":
            raise DstrainError(_advice(spec, cluster, sizes[0]))
        sizes = sizes[: max(1, len(held))]
    meta_model = synthetic_meta_model(spec) if synthetic else spec.meta_model()
    trials: list[Trial] = []
    try:
        watched = TrialRunner(dry_loop(spec, meta_model, ranks, warmup + steps))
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
    with redirected_output(Path(os.devnull)) as terminal:
        show_messages(level, partial(print, file=terminal))
        try:
            yield
        finally:
            show_messages(level)
