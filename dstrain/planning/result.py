"""The plan of a job, as `dstrain plan` reports it."""

from dataclasses import dataclass

from dstrain.planning.duration import Rates, communicated_bytes, host_seconds, step_seconds, useful_operations
from dstrain.planning.job import PlannedJob
from dstrain.planning.memory import checkpoint_bytes, estimate_memory, fits
from dstrain.planning.remedies import Remedy, remedies


@dataclass(frozen=True)
class Rehearsal:
    """The result of running rank 0 of a job alone on this machine, to measure its peak memory."""

    device: str
    """Where the rehearsal ran, "cpu" or "cuda". A CPU simulates the job's GPU if there is none here."""
    predicted_bytes: int
    """The estimated peak on that device, in bytes.

    For a simulated GPU it differs from the plan's: a CPU has Python's overhead in place of the CUDA context,
    and nowhere to offload to.
    """
    peak_bytes: int | None = None
    """The measured peak in bytes, or None if the rehearsal did not fit on this machine."""
    problem: str | None = None
    """Why there is no measured peak, with advice."""


@dataclass(frozen=True)
class Plan:
    """A job's estimated memory, communication and duration, and whether it fits its cluster."""

    model: str
    """The model's Hub name or folder."""
    parameters: int
    """The number of parameters of the language model, without a method's own heads."""
    trained_parameters: int
    """The number of parameters that are trained, a method's heads included."""
    nodes: int
    """The number of nodes."""
    ranks: int
    """The number of ranks over all nodes."""
    device: str
    """What a rank computes on: "cuda" or "cpu"."""
    precision: str
    """The precision of weights and activations: "bf16" or "fp32"."""
    memory: dict[str, int]
    """A rank's peak memory in bytes, by part, such as "weights", "optimiser" and "activations"."""
    bytes_per_rank: int
    """A rank's peak memory on its device: the sum of `memory`."""
    available_bytes_per_rank: int
    """The memory that a rank has: its GPU's, or its share of the node's."""
    host_bytes_per_node: int
    """The host memory that a node needs, for all its ranks and with room to save and export."""
    available_host_bytes_per_node: int | None
    """The host memory that a node has, or None if `--mem` did not state it."""
    fits: bool
    """Whether the job fits both limits. A rehearsal's measurement corrects the estimate for this verdict."""
    remedies: list[Remedy]
    """Ways to make the job fit. The list is empty if the job fits, or if no way was found."""
    checkpoint_bytes: int
    """The size of one checkpoint on disk."""
    micro_batch_tokens: int
    """The tokens in the fullest micro-batch."""
    micro_batches_per_step: float
    """The mean number of micro-batches that a rank runs in a step."""
    communicated_bytes_per_step: int
    """The bytes that each rank receives in a step, in all-gathers and gradient reductions."""
    flops_per_step: float
    """The FLOPs of a step over all ranks, without padding or recomputation."""
    seconds_per_step: float
    """The duration of a step, at the rates given in `assumptions`."""
    steps: int | None
    """The run's steps, or None if the examples are synthetic and `train.steps` is not set."""
    hours: float | None
    """The duration of all steps, without validation or saving. It is None where `steps` is."""
    assumptions: list[str]
    """Sentences for the user on the data and the rates behind the estimates."""
    rehearsal: Rehearsal | None = None
    """The measured peak memory, if a rehearsal was asked for."""
    host_seconds_per_step: float = 0.0
    """The time that Python takes to issue a step's work. On GPUs it overlaps with the arithmetic."""
    gathers_per_micro_batch: int = 0
    """The number of all-gathers of weights in a micro-batch's forward and backward passes."""


def plan_of(job: PlannedJob, model: str, rates: Rates) -> Plan:
    """Estimate a job's plan. `model` is the name to report: a synthetic job's config has another."""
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
        return f"The data has {corpus.summary}. The estimate uses its first steps."
    return (
        f"The data was not read: every example has {len(corpus[0])} tokens, {corpus[0].answer.sum()} of them "
        "in its answer (--prompt-tokens, --response-tokens), and the vocabulary is untrimmed."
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
