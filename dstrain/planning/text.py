"""Format a `Plan` as text for the terminal."""

import textwrap
from collections.abc import Iterator

from dstrain.planning.job import GIB
from dstrain.planning.result import Plan


def page(plan: Plan) -> str:
    """Return all that `dstrain plan` prints: the memory table, the costs, the assumptions and the verdict."""
    devices = f"{plan.ranks} {'GPU' if plan.device == 'cuda' else 'CPU rank'}{'s' * (plan.ranks > 1)}"
    heading = (
        f"{plan.model}: {_count(plan.parameters)} parameters, {_count(plan.trained_parameters)} trained with "
        f"any heads.\n{devices} on {plan.nodes} node{'s' * (plan.nodes > 1)}, in {plan.precision}."
    )
    assumptions = [textwrap.fill(text, 100) for text in plan.assumptions]
    return "\n\n".join([heading, *map("\n".join, (_memory(plan), _costs(plan), assumptions)), verdict(plan)])


def verdict(plan: Plan) -> str:
    """Return a sentence on whether the job fits, followed by the remedies if it does not."""
    needs = f"{gib(plan.bytes_per_rank)} of a rank's {gib(plan.available_bytes_per_rank)}"
    if plan.available_host_bytes_per_node:
        needs += (
            f", and {gib(plan.host_bytes_per_node)} of a node's {gib(plan.available_host_bytes_per_node)}"
        )
    if plan.rehearsal and plan.rehearsal.peak_bytes:
        share = plan.rehearsal.peak_bytes / plan.rehearsal.predicted_bytes
        needs += f". The rehearsal took {share:.0%} of its plan"
    if plan.fits:
        return f"The job fits: it is planned to take {needs}."
    lines = [f"The job does not fit: it is planned to take {needs}."]
    if not plan.remedies:
        return (
            f"{lines[0]} It needs larger devices, a lower data.max_length, or model.adapter={{kind: lora}}."
        )
    for remedy in plan.remedies:
        words = [f"--nodes {remedy.nodes}"] * (remedy.nodes != plan.nodes) + remedy.overrides
        lines.append(f"  It would take {gib(remedy.bytes_per_rank)} with {' '.join(words)}")
    return "\n".join(lines)


def gib(size: float) -> str:
    """Format a number of bytes in GiB, such as "1.50 GiB" or "80.0 GiB"."""
    return f"{size / GIB:,.{2 if size < 10 * GIB else 1}f} GiB"


def _memory(plan: Plan) -> Iterator[str]:
    yield f"Memory of a rank, with {plan.micro_batch_tokens:,} tokens in its micro-batch"
    for name, size in {**plan.memory, "total": plan.bytes_per_rank}.items():
        yield f"  {name:<24}{size / GIB:>9,.2f} GiB"
    if (rehearsal := plan.rehearsal) and rehearsal.peak_bytes:
        place = f"on {'a GPU' if rehearsal.device == 'cuda' else 'the CPU'}"
        planned = f"where {gib(rehearsal.predicted_bytes)} was planned"
        yield f"  {'rehearsed':<24}{rehearsal.peak_bytes / GIB:>9,.2f} GiB {place}, {planned}"
    elif rehearsal:
        yield f"  The rehearsal gave no figure. {rehearsal.problem}"


def _costs(plan: Plan) -> Iterator[str]:
    rounds = plan.micro_batches_per_step
    step = f"{plan.seconds_per_step:.3g} s, in {rounds:.3g} micro-batch{'es' * (rounds > 1)} a rank"
    rows = {
        "Host memory of a node": gib(plan.host_bytes_per_node),
        "A checkpoint": gib(plan.checkpoint_bytes),
        "Communication": f"{gib(plan.communicated_bytes_per_step)} into each rank, each step",
        "A step": step,
        "The host's work": f"{plan.host_seconds_per_step:.2g} s a step, "
        f"with {plan.gathers_per_micro_batch} gathers a micro-batch",
        "The run": f"{plan.hours:,.1f} hours for {plan.steps:,} steps"
        if plan.steps
        else "depends on the data",
    }
    return (f"{name:<26}{text}" for name, text in rows.items())


def _count(number: int) -> str:
    if number >= 1e9:
        return f"{number / 1e9:.2f}B"
    return f"{number / 1e6:.1f}M" if number >= 1e6 else f"{number:,}"
