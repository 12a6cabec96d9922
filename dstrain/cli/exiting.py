import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from dstrain.errors import Interrupted


@contextmanager
def exiting_on_signal() -> Iterator[None]:
    """With the signal's own exit code. Typer would take any signal for Ctrl-C."""
    try:
        yield
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        raise typer.Exit(interruption.exit_code) from None
