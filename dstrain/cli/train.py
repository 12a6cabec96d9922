"""The `dstrain train` command."""

import typer

from dstrain.cli import options
from dstrain.cli.exiting import exiting_on_signal


def train(
    config: options.ConfigArgument,
    overrides: options.Overrides = None,
    ranks: options.Ranks = None,
    accept_changes: options.AcceptChanges = False,
) -> None:
    """Train, or continue the run in the config's output folder."""
    from dstrain.api.train import train
    from dstrain.distributed.identity import is_main_process

    with exiting_on_signal():
        outcome = train(config, overrides or (), ranks=ranks, accept_changes=accept_changes)
    if outcome.signal:
        raise typer.Exit(128 + outcome.signal)  # a script must not take a stopped run for a finished one
    if outcome.model and is_main_process():
        print(outcome.model)
