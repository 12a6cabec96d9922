from typing import Annotated

import typer

from dstrain.cli.exiting import exiting_on_signal
from dstrain.cli.options import ConfigArgument, Overrides, Ranks


def train(
    config: ConfigArgument,
    overrides: Overrides = None,
    ranks: Ranks = None,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Continue a run although its config or data has changed.")
    ] = False,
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
