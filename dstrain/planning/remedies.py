"""Find the changes to the settings or the number of nodes that would make a job fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from dstrain.config.loading import load_config
from dstrain.planning.job import PlannedJob
from dstrain.planning.memory import estimate_memory, fits

_MOST_NODES = 512
_CHECKPOINTING = "train.gradient_checkpointing=true"


@dataclass(frozen=True)
class Remedy:
    """One way to make a job fit in memory."""

    overrides: list[str]
    """The `section.key=value` overrides to apply. There are none if more nodes are enough."""
    nodes: int
    """The number of nodes to run on, which may be the number that was planned."""
    bytes_per_rank: int
    """The estimated peak memory of a rank after the change, in bytes."""


def remedies(job: PlannedJob) -> list[Remedy]:
    """Return ways to make the job fit, each with the fewest nodes and then the largest micro-batch.

    The candidates are smaller micro-batches, gradient checkpointing, sharding of resident weights, offloading
    and more nodes. Dropout's masks depend on the micro-batch size and the number of ranks; nothing else about
    a step does.
    """
    checkpointing = [] if job.config.train.gradient_checkpointing else [_CHECKPOINTING]
    sharding = ["deepspeed=zero3"] if job.is_resident else []
    settings = [[], checkpointing, sharding, sharding + checkpointing]
    here = [_smaller(job, overrides, job.cluster.nodes) for overrides in settings]
    if job.cluster.device == "cuda" and not any(here):
        here.append(_smaller(job, ["deepspeed=zero3_offload", *checkpointing], job.cluster.nodes))
    larger = next(_on_more_nodes(job, []), None) or next(_on_more_nodes(job, settings[-1], shrink=True), None)
    return list({repr(remedy): remedy for remedy in [*here, larger] if remedy}.values())


def _on_more_nodes(job: PlannedJob, overrides: list[str], shrink: bool = False) -> Iterator[Remedy]:
    nodes = job.cluster.nodes
    while (nodes := 2 * nodes) <= _MOST_NODES:
        if remedy := (_smaller if shrink else _tried)(job, overrides, nodes):
            yield remedy


def _smaller(job: PlannedJob, overrides: list[str], nodes: int) -> Remedy | None:
    """Halve the micro-batch until the job fits, or the longest example has one to itself."""
    tokens, remedy = job.tokens, _tried(job, overrides, nodes)
    while not remedy and tokens > job.workload.longest:
        tokens = max(job.workload.longest, 1 << (tokens - 1).bit_length() - 1)
        remedy = _tried(job, [*overrides, f"train.micro_batch_tokens={tokens}"], nodes)
    return remedy


def _tried(job: PlannedJob, overrides: list[str], nodes: int) -> Remedy | None:
    changed = replace(
        job, config=load_config(job.config, overrides), cluster=replace(job.cluster, nodes=nodes)
    )
    return Remedy(overrides, nodes, estimate_memory(changed).total) if fits(changed) else None
