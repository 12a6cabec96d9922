"""The `dstrain status` command."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from dstrain.cli import options

if TYPE_CHECKING:
    from dstrain.runs.status import Status
    from dstrain.studies.sweeps.status import SweepStatus


def status(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or a sweep's.")],
    verify: Annotated[
        bool, typer.Option("--verify", help="Compare every checkpoint with its checksums.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show a run's progress and checkpoints, or a sweep's runs. Exits with 1 if a checkpoint is damaged."""
    from dstrain.api.status import status
    from dstrain.studies.sweeps.status import SweepStatus

    found = status(run, verify=verify)
    if isinstance(found, SweepStatus):
        lines, is_damaged = sweep_lines(found), any(run.damaged for run in found.runs)
    else:
        lines, is_damaged = _lines(found, verify), any(checkpoint.damage for checkpoint in found.checkpoints)
    print(json.dumps(asdict(found)) if as_json else "\n".join(lines))
    if is_damaged:
        raise typer.Exit(1)


def sweep_lines(sweep: "SweepStatus") -> Iterator[str]:
    counts = Counter(run.state for run in sweep.runs)
    yield f"{sweep.output}: " + ", ".join(f"{count} {state}" for state, count in counts.items())
    width = max((len(run.name) for run in sweep.runs), default=0)
    for run in sorted(sweep.runs, key=lambda run: (run.name.rpartition("/")[0], run.seed)):
        facts = [run.state + (f" at step {run.step}" + f" of {run.steps}" * bool(run.steps)) * bool(run.step)]
        facts += [f"job {run.job}"] if run.job and run.state != "finished" else []
        facts += [f"step {step} is DAMAGED" for step in run.damaged]
        yield f"  {run.name:<{width}}  {', '.join(facts)}"
        if run.error:
            yield f"    {run.error.splitlines()[-1 if 'Traceback' in run.error else 0]}"


def _lines(found: "Status", verified: bool) -> Iterator[str]:
    from rich.filesize import decimal

    progress = f"step {found.step}" + (f" of {found.steps}" if found.steps else "")
    yield f"{found.state.capitalize()} at {progress}" + (f" ({found.held_by})" if found.held_by else "")
    figures = {name: value for name, value in found.last_metrics.items() if isinstance(value, float)}
    if figures:
        yield "  " + ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
    yield "Checkpoints:" if found.checkpoints else "No checkpoint yet."
    for checkpoint in found.checkpoints:
        facts = [f"{checkpoint.ranks} ranks", decimal(checkpoint.bytes or 0)]
        facts += [f"valid_loss {checkpoint.valid_loss:.4g}"] if checkpoint.valid_loss is not None else []
        if checkpoint.score is not None and found.best_metric != "valid_loss":
            facts.append(f"{found.best_metric} {checkpoint.score:.4g}")
        facts += ["the best"] if checkpoint.step == found.best_step and len(found.checkpoints) > 1 else []
        facts += ["verified"] if verified else []
        verdict = f"DAMAGED: {checkpoint.damage}" if checkpoint.damage else ", ".join(facts)
        yield f"  step-{checkpoint.step:08d}  {verdict}"
    if found.set_aside:
        yield f"Damaged, and set aside: {', '.join(found.set_aside)}"
    if found.model:
        yield f"Model: {found.model}"
