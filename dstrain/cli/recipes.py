"""The `dstrain recipes` command."""

from typing import Annotated

import typer

from dstrain import recipes as bundled


def recipes(name: Annotated[str | None, typer.Argument(help="The recipe to print.")] = None) -> None:
    """List the bundled recipes, or print one to start your own config from."""
    if name:
        print(bundled.text(name), end="")
        return
    for known in bundled.names():
        print(f"{known:<24}{bundled.summary(known)}")
