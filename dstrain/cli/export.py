"""The `dstrain export` command."""

from typing import Annotated

from typer import Argument, Option

from dstrain.cli import options


def export(
    run: options.RunArgument,
    output: Annotated[str, Argument(metavar="OUT", help="A new folder.")],
    step: Annotated[
        str | None, Option(metavar="N|best", help="The checkpoint.  [default: the last whole one]")
    ] = None,
    dtype: Annotated[
        str | None, Option(help="fp32, bf16 or fp16.  [default: the run's; for an adapter, fp32]")
    ] = None,
    shard_gb: Annotated[float, Option(min=0, help="The size at which a new weight file starts.")] = 5.0,
    base: Annotated[
        str | None, Option(help="Where the base model is now, if the run needs it and it moved.")
    ] = None,
    merge: Annotated[bool, Option("--merge", help="Fold the run's adapter into its base model.")] = False,
) -> None:
    """Write a Hugging Face folder from a checkpoint. It needs no GPU and no network."""
    from dstrain.api.export import export

    chosen = int(step) if step and step.isdecimal() else step
    print(
        export(run, output, step=chosen, dtype=dtype, shard_bytes=int(shard_gb * 1e9), base=base, merge=merge)
    )
