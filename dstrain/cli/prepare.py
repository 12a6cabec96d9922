"""The `dstrain prepare` command."""

from dstrain.cli import options
from dstrain.cli.exiting import resumable


@resumable()
def prepare(config: options.ConfigArgument, overrides: options.Overrides = None) -> None:
    """Tokenise the data and fetch the model, so that a job starts at once and needs no network."""
    from dstrain.api.prepare import prepare

    prepared = prepare(config, overrides or ())
    print(f"train: {prepared.spec.train.summary}")
    if prepared.spec.valid:
        print(f"valid: {prepared.spec.valid.summary}")
    print(f"cache: {prepared.cache}")
    print(f"model: {prepared.model}")
