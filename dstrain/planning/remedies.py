"""For a job that does not fit: the changes after which it would."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from dstrain.config.loading import load_config
from dstrain.planning.job import PlannedJob
from dstrain.planning.memory import estimate_memory, fits

_MOST_NODES = 512
_CHECKPOINTING = "train.gradient_checkpointing=true"


@dataclass(frozen=True)
class Remedy:
    overrides: list[str]
    nodes: int
    bytes_per_rank: int


def remedies(job: PlannedJob) -> list[Remedy]:
    """None changes what the run learns. Each has the fewest nodes, and then the largest micro-batch."""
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
