"""The plan of a job, as `dstrain plan` reports it."""

from dataclasses import dataclass

from dstrain.planning.duration import Rates, communicated_bytes, host_seconds, step_seconds, useful_operations
from dstrain.planning.job import PlannedJob
from dstrain.planning.memory import checkpoint_bytes, estimate_memory, fits
from dstrain.planning.remedies import Remedy, remedies


@dataclass(frozen=True)
class Rehearsal:
    device: str
    """Where it ran."""
    predicted_bytes: int
    """The plan for that place. A CPU has Python where a GPU has its context, and nowhere to offload to."""
    peak_bytes: int | None = None
    problem: str | None = None
    """Why there is no peak."""


@dataclass(frozen=True)
class Plan:
    model: str
    parameters: int
    """Of the language model, without a method's own heads."""
    trained_parameters: int
    nodes: int
    ranks: int
    device: str
    precision: str
    memory: dict[str, int]
    bytes_per_rank: int
    available_bytes_per_rank: int
    host_bytes_per_node: int
    available_host_bytes_per_node: int | None
    fits: bool
    remedies: list[Remedy]
    checkpoint_bytes: int
    micro_batch_tokens: int
    """In the fullest micro-batch."""
    micro_batches_per_step: float
    communicated_bytes_per_step: int
    """Received by each rank."""
    flops_per_step: float
    seconds_per_step: float
    steps: int | None
    hours: float | None
    assumptions: list[str]
    rehearsal: Rehearsal | None = None
    host_seconds_per_step: float = 0.0
    """What Python takes to issue a step. On GPUs it goes on beside the arithmetic."""
    gathers_per_micro_batch: int = 0


def plan_of(job: PlannedJob, model: str, rates: Rates) -> Plan:
    cluster, workload, weights = job.cluster, job.workload, job.footprint.weights
    memory, seconds = estimate_memory(job), step_seconds(job, rates)
    return Plan(
        model=model,
        parameters=weights.of_model,
        trained_parameters=weights.trained,
        nodes=cluster.nodes,
        ranks=cluster.ranks,
        device=cluster.device,
        precision=job.precision,
        memory=memory.parts,
        bytes_per_rank=memory.total,
        available_bytes_per_rank=cluster.rank_bytes,
        host_bytes_per_node=memory.host,
        available_host_bytes_per_node=cluster.node_bytes,
        fits=fits(job),
        remedies=[] if fits(job) else remedies(job),
        checkpoint_bytes=checkpoint_bytes(job),
        micro_batch_tokens=job.tokens,
        micro_batches_per_step=workload.micro_batches,
        communicated_bytes_per_step=communicated_bytes(job),
        flops_per_step=useful_operations(job),
        seconds_per_step=sum(seconds.values()),
        steps=workload.steps,
        hours=workload.steps and workload.steps * sum(seconds.values()) / 3600,
        assumptions=[_of_data(job), _of_time(job, rates, seconds), *_of_guess(job)],
        host_seconds_per_step=host_seconds(job),
        gathers_per_micro_batch=len(job.gathers),
    )


def _of_data(job: PlannedJob) -> str:
    corpus = job.workload.spec.train
    if not job.workload.synthetic:
        return f"The data has {corpus.summary}. Its first steps stand for all."
    return (
        f"The data was not read: every example has {len(corpus[0])} tokens, {corpus[0].answer.sum()} of them "
        "in its answer (--prompt-tokens, --response-tokens), and the vocabulary is whole."
    )


def _of_guess(job: PlannedJob) -> list[str]:
    obstacle = job.footprint.obstacle
    return [f"Activations are a rough guess: the loss needs a real run ({obstacle})."] if obstacle else []


def _of_time(job: PlannedJob, rates: Rates, seconds: dict[str, float]) -> str:
    text = f"A rank sustains {rates.tflops:g} TFLOP/s (--tflops)"
    if job.cluster.ranks > 1:
        text += f" and meanwhile receives {rates.gb_per_s:g} GB/s (--bandwidth)"
    waits = [f"{spent:.2g} s for {name}" for name, spent in seconds.items() if spent and name != "arithmetic"]
    return text + (f". In a step it waits {' and '.join(waits)}." if waits else ".")
