"""The `dstrain sweep` command, and the one that each task of a sweep's job array runs."""

from pathlib import Path

import typer

from dstrain.cli import options
from dstrain.cli.exiting import exiting_on_signal
from dstrain.cli.status import sweep_lines


def sweep(
    config: options.ConfigArgument,
    overrides: options.Overrides = None,
    vary: options.Vary = None,
    seeds: options.Seeds = None,
    ranks: options.Ranks = None,
    accept_changes: options.AcceptChanges = False,
) -> None:
    """Train every combination and seed, or continue to. Exits with 1 if a run has failed."""
    from dstrain.api.sweep import sweep

    with exiting_on_signal():
        result = sweep(
            config,
            overrides or (),
            vary=vary or (),
            seeds=seeds or 1,
            ranks=ranks,
            accept_changes=accept_changes,
        )
    print("\n".join(sweep_lines(result)))
    if result.signal:
        raise typer.Exit(128 + result.signal)
    if any(run.error for run in result.runs):
        raise typer.Exit(1)


def sweep_task(file: Path) -> None:
    """Train the one run that the script from `dstrain submit` has written to FILE."""
    from dstrain.studies.sweeps.training import train_task

    with exiting_on_signal():
        if signal := train_task(file.read_text(encoding="utf-8")):
            raise typer.Exit(128 + signal)
