"""Estimate a rank's peak memory by part, and a node's host memory."""

import itertools
import math
from dataclasses import dataclass

from dstrain.kernels.cross_entropy import CHUNK_BYTES
from dstrain.methods.base import Sizes
from dstrain.planning.job import GIB, PlannedJob

RUNTIME_BYTES = {"cuda": int(1.5 * GIB), "cpu": int(0.7 * GIB)}
"""A rank's fixed overhead: the CUDA context and NCCL's and cuBLAS's buffers, or Python and its libraries."""

_HOST_BYTES_OF_GPU_RANK = 3 * GIB
_SLACK = {"cuda": 0.1, "cpu": 0.5}
"""What the allocator loses to fragmentation, as a share of the transient tensors.

A CPU rank never trims its heap, and a large tensor seldom fits a gap in it.
"""
_BYTES_A_TOKEN = 1600
"""A tokenizer's memory for each entry of its vocabulary."""
_SCORED_MARGIN = 1.5
"""Another micro-batch may score this many times as many tokens as the one that was traced."""
_FP32 = 4


@dataclass(frozen=True)
class Memory:
    """The estimated peak memory of a job, in bytes."""

    parts: dict[str, int]
    """The bytes on a rank's device, by what they hold, such as "weights" or "activations"."""
    offloaded: int
    """The bytes that a rank offloads to its host."""
    host: int
    """The host memory of a node, for all its ranks and with room to save and export."""

    @property
    def total(self) -> int:
        """The peak on a rank's device."""
        return sum(self.parts.values())


def fits(job: PlannedJob) -> bool:
    """Return whether the estimate is within a rank's memory, and within a node's if that is known."""
    memory = estimate_memory(job)
    return memory.total <= job.cluster.rank_bytes and memory.host <= (job.cluster.node_bytes or math.inf)


def estimate_memory(job: PlannedJob) -> Memory:
    """Estimate a job's peak memory from its footprint, its DeepSpeed config and its number of ranks."""
    weights, cluster = job.footprint.weights, job.cluster
    persistent, offloaded = _persistent(job)
    transient = _transient(job)
    parts = {
        **persistent,
        **transient,
        **job.workload.spec.method.extra_memory(_sizes(job)),
        "allocator": _SLACK[cluster.device] * sum(transient.values()),
        "runtime": RUNTIME_BYTES[cluster.device],
    }
    if cluster.device == "cpu":
        parts["runtime"] += _BYTES_A_TOKEN * len(job.workload.spec.method.architecture.tokenizer.stock)
    own = sum(parts.values()) if cluster.device == "cpu" else _HOST_BYTES_OF_GPU_RANK + offloaded
    saving = checkpoint_bytes(job) / cluster.ranks  # a save copies the shards, so that training can go on
    exporting = weights.largest * (_FP32 + job.element_bytes)
    host = cluster.ranks_per_node * (own + saving) + exporting
    return Memory({name: int(size) for name, size in parts.items()}, int(offloaded), int(host))


def checkpoint_bytes(job: PlannedJob) -> int:
    """Return the size of one checkpoint, over all ranks."""
    return 3 * _FP32 * job.footprint.weights.trained  # the weights, and Adam's two moments


def _persistent(job: PlannedJob) -> tuple[dict[str, float], float]:
    """Return the bytes of a rank's shards: those on the device by part, and the total offloaded."""
    weights, ranks = job.footprint.weights, job.cluster.ranks
    own_weights = job.element_bytes * weights.total / ranks
    gradients = _FP32 * weights.trained / ranks
    has_master_copy = job.precision != "fp32" or job.offloads("optimizer")
    optimiser = (2 + has_master_copy) * gradients
    offloaded = 0.0
    if job.offloads("param"):
        own_weights, offloaded = 0, own_weights
    if job.offloads("optimizer"):
        gradients, optimiser, offloaded = 0, 0, offloaded + 2 * gradients + optimiser
    parts = {"weights": own_weights, "gradients": gradients, "optimiser": optimiser}
    if (group := job.buffers.group_size) and job.gathers:
        parts["hierarchical shards"] = job.element_bytes * weights.total / group
    return parts, offloaded


def _transient(job: PlannedJob) -> dict[str, float]:
    """Return the transient bytes at the loss by part, and by how much the backward pass exceeds them."""
    weights, size = job.footprint.weights, job.element_bytes
    activations, layer = _activations(job)
    largest, ahead = _gathered(job)
    at_loss = {"gathered layers": largest + ahead, "activations": activations, "loss chunk": _loss(job)}

    always = largest + ahead if job.is_resident else 0
    waiting = size * weights.head * (weights.head_is_tied and weights.head_is_trained)
    whole = always or (3 * size * weights.layer if job.gathers else 0)  # one is held twice as it arrives
    in_layers = activations + layer / 2 + whole + waiting + _buckets(job)

    table = size * weights.largest_trained
    is_sparse = bool(waiting) and job.cluster.device == "cpu"
    copied_by_gloo = job.cluster.device == "cpu" and job.cluster.ranks > 1
    sent = job.reduced_bytes * weights.largest_trained * (job.cluster.ranks > 1)
    copies = sent * (copied_by_gloo + (job.reduced_bytes != size) + 1 / job.cluster.ranks)
    at_embedding = always + max(waiting + table * (not is_sparse), table + copies)

    later = max(in_layers, at_embedding)
    return at_loss | {"backward pass": max(0, later - sum(at_loss.values()))}


def _buckets(job: PlannedJob) -> float:
    """Return the bytes of the gradients that await reduction, and of those being reduced."""
    bucket = min(job.buffers.reduce_bucket, job.footprint.weights.trained) * (job.cluster.ranks > 1)
    return (job.element_bytes + job.reduced_bytes) * bucket


def _gathered(job: PlannedJob) -> tuple[float, float]:
    """Return the bytes of the largest weight, and of the others that are gathered at the same time."""
    weights, size, buffers = job.footprint.weights, job.element_bytes, job.buffers
    if job.cluster.ranks == 1 and not job.offloads("param"):
        return 0, 0  # a lone rank's shards are the weights
    others = weights.total - weights.largest
    if not job.is_resident:
        others = min(others, _fetched_during_the_loss(job) + min(buffers.reuse_distance, buffers.max_live))
    return size * weights.largest, size * others


def _fetched_during_the_loss(job: PlannedJob) -> int:
    """Return the elements prefetched after the head: one unit, and as many more as the bucket holds."""
    room, head = min(job.buffers.prefetch, job.buffers.max_live), job.footprint.weights.head
    following = list(itertools.takewhile(lambda size: size < head, reversed(job.gathers)))[::-1]
    totals = list(itertools.accumulate(following)) or [job.footprint.weights.layer]
    return max(total for total in totals if total <= room or total == totals[0]) if room else 0


def _activations(job: PlannedJob) -> tuple[float, float]:
    """Return the bytes of activation memory, and the largest layer's part of them."""
    footprint = job.footprint
    kept, layer = footprint.kept, max(footprint.layers, default=0)
    if job.config.train.gradient_checkpointing:
        kept += footprint.layer_inputs + layer - sum(footprint.layers)
    return kept * _scale(job), layer * _scale(job)


def _loss(job: PlannedJob) -> float:
    """Return the bytes of a chunk of logits and of the head's gradient, which several chunks sum in fp32."""
    weights, size = job.footprint.weights, job.element_bytes
    scored = min(job.tokens, _SCORED_MARGIN * job.footprint.scored * _scale(job))
    logits, gradient = size * scored * weights.vocabulary, size * weights.head * weights.head_is_trained
    if not job.footprint.packs:
        return gradient + job.tokens * weights.vocabulary * 2 * size + logits / size * 2 * _FP32
    if logits > CHUNK_BYTES and size < _FP32:
        gradient += gradient // size * _FP32
    return gradient + min(logits, CHUNK_BYTES)


def _scale(job: PlannedJob) -> float:
    return job.tokens / job.footprint.tokens


def _sizes(job: PlannedJob) -> Sizes:
    footprint, weights = job.footprint, job.footprint.weights
    unfused = footprint.kept + footprint.scores * (_FP32 + 2 * job.element_bytes)
    return Sizes(
        ranks=job.cluster.ranks,
        element_bytes=job.element_bytes,
        parameters=weights.total,
        trained=weights.trained,
        largest=weights.largest,
        tokens=job.tokens,
        activations=int(footprint.kept * _scale(job)),
        eager_activations=int(unfused * _scale(job)),
        held_activations=int(_activations(job)[0]),
    )
