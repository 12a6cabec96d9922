"""Exit codes for commands that a signal interrupts."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from dstrain.errors import Interrupted


@contextmanager
def exiting_on_signal() -> Iterator[None]:
    """Turn `Interrupted` into an exit with the signal's own code. Typer would take any signal for Ctrl-C."""
    try:
        yield
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        raise typer.Exit(interruption.exit_code) from None


@contextmanager
def resumable() -> Iterator[None]:
    """Mark a command that keeps its work as it goes: at a Slurm job's time limit, it ends and requeues."""
    from dstrain.scheduler.preemption import requeueing_alone

    with exiting_on_signal(), requeueing_alone():
        yield
