"""Estimate a step's communication and FLOPs, and how long it takes at assumed rates."""

from dataclasses import dataclass

from dstrain.planning.job import Cluster, PlannedJob

_HOST_GB_PER_S = 10
"""The assumed rate of offloading: between a GPU and its host, and through AdamW on the host's cores."""
_UPDATE_BYTES = 28
"""AdamW reads four fp32 numbers for each weight, and writes three."""
_GB_PER_S_IN_A_NODE = 200
_SECONDS_A_CALL = 20e-6
"""The host's time for an operator of the forward pass, and as much again in the backward pass."""
_SECONDS_A_GATHER = 1e-3
"""The host's time for an all-gather and its share of the gradient reductions.

This and `_SECONDS_A_CALL` are fitted to `benchmarks/host_time.py` on a Zen 3 core.
"""


@dataclass(frozen=True)
class Rates:
    """What one rank sustains: arithmetic in TFLOP/s, and incoming communication in GB/s."""

    tflops: float
    gb_per_s: float

    @classmethod
    def assumed(cls, cluster: Cluster, tflops: float | None = None, gb_per_s: float | None = None) -> "Rates":
        """Return the given rates, with a default for each that is None.

        A GPU's defaults are half of an A100's peak, and NVLink within a node or InfiniBand between nodes.
        """
        if cluster.device == "cpu":
            return cls(tflops or 0.1, gb_per_s or 1)
        return cls(tflops or 150, gb_per_s or (_GB_PER_S_IN_A_NODE if cluster.nodes == 1 else 50))


def communicated_bytes(job: PlannedJob) -> int:
    """Return the bytes that a rank receives in a step, in all-gathers of weights and gradient reductions."""
    return int(sum(_traffic(job)))


def _traffic(job: PlannedJob) -> tuple[float, float]:
    """Return the bytes that a rank receives in a step from all ranks, and from its hierarchical group."""
    weights, ranks, rounds = job.footprint.weights, job.cluster.ranks, job.workload.micro_batches
    gathered = weights.total if job.is_resident else rounds * sum(job.gathers)
    group = job.buffers.group_size
    from_all = min(gathered, weights.total) if group else gathered
    reduced = job.reduced_bytes * rounds * weights.trained
    from_group = job.element_bytes * (gathered - from_all) * (group - 1) / (group or 1)
    return (job.element_bytes * from_all + reduced) * (ranks - 1) / ranks, from_group


def host_seconds(job: PlannedJob) -> float:
    """Estimate the seconds that Python takes to issue a step's work. No GPU can finish the step sooner."""
    passes = 2 + job.config.train.gradient_checkpointing
    each = passes * job.footprint.calls * _SECONDS_A_CALL + len(job.gathers) * _SECONDS_A_GATHER
    return job.workload.micro_batches * each


def useful_operations(job: PlannedJob) -> float:
    """Return the FLOPs of a step over all ranks, without padding or recomputation."""
    return job.footprint.operations * job.workload.step_tokens / job.footprint.tokens


def step_seconds(job: PlannedJob, rates: Rates) -> dict[str, float]:
    """Estimate a step's seconds by part: arithmetic, communication, the host's work and offloading.

    The parts add up to the step, because communication and the host's work count only as far as they do not
    overlap with the rest.
    """
    ranks, weights, rounds = job.cluster.ranks, job.footprint.weights, job.workload.micro_batches
    recomputing = 4 / 3 if job.config.train.gradient_checkpointing else 1
    arithmetic = recomputing * useful_operations(job) / ranks / (rates.tflops * 1e12)
    on_gpus, (from_all, from_group) = job.cluster.device == "cuda", _traffic(job)
    is_in_node = on_gpus and job.buffers.group_size <= job.cluster.ranks_per_node
    group_rate = max(rates.gb_per_s, _GB_PER_S_IN_A_NODE * is_in_node)
    communication = (from_all / rates.gb_per_s + from_group / group_rate) / 1e9
    moved = job.offloads("param") * rounds * sum(job.gathers) * job.element_bytes
    moved += job.offloads("optimizer") * weights.trained * (_UPDATE_BYTES + 8 * rounds)
    return {
        "arithmetic": arithmetic,
        "communication": max(0, communication - arithmetic),
        "the host": max(0, host_seconds(job) - on_gpus * max(arithmetic, communication)),
        "offload": moved / ranks / (_HOST_GB_PER_S * 1e9),
    }
