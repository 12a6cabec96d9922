"""The `dstrain prepare` command."""

from typing import Annotated

from typer import Option

from dstrain.cli import options
from dstrain.cli.exiting import resumable


@resumable()
def prepare(
    config: options.ConfigArgument,
    overrides: options.Overrides = None,
    ranks: Annotated[
        int | None, Option(help="Local ranks that share the tokenising.  [default: one process with workers]")
    ] = None,
) -> None:
    """Tokenise the data and fetch the model, so that a job starts at once and needs no network."""
    from dstrain.api.prepare import prepare
    from dstrain.distributed.identity import is_main_process, launched_identity

    identity = launched_identity()
    prepared = prepare(config, overrides or (), ranks=identity.size if identity and ranks is None else ranks)
    if not is_main_process():
        return
    print(f"train: {prepared.spec.train.summary}")
    if prepared.spec.valid:
        print(f"valid: {prepared.spec.valid.summary}")
    print(f"cache: {prepared.cache}")
    print(f"model: {prepared.model}")
