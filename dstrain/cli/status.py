"""The `dstrain status` command."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from dstrain.cli import options

if TYPE_CHECKING:
    from dstrain.api.status import Status


def status(
    run: options.RunArgument,
    verify: Annotated[
        bool, typer.Option("--verify", help="Compare every checkpoint with its checksums.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show a run's progress and checkpoints. Exits with 1 if a checkpoint is damaged."""
    from dstrain.api.status import status

    found = status(run, verify=verify)
    print(json.dumps(asdict(found)) if as_json else "\n".join(_lines(found, verify)))
    if any(checkpoint.damage for checkpoint in found.checkpoints):
        raise typer.Exit(1)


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
        facts += ["verified"] if verified else []
        verdict = f"DAMAGED: {checkpoint.damage}" if checkpoint.damage else ", ".join(facts)
        yield f"  step-{checkpoint.step:08d}  {verdict}"
    if found.set_aside:
        yield f"Damaged, and set aside: {', '.join(found.set_aside)}"
    if found.model:
        yield f"Model: {found.model}"
