"""Show training progress: as a bar on a terminal, and as plain lines in a log."""

import logging
import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import TextIO

import rich.progress
from rich.console import Console

from dstrain.distributed.console import show_messages

_RECENT_STEPS = 20


class Progress:
    """A display of the step, the loss, the throughput and the estimated time left.

    Args:
        bar: The bar to draw. If it is disabled, plain lines are printed instead.
        done: The number of steps that were finished before this start.
        steps: The run's total number of steps.
        line_seconds: The least time between two plain lines.
    """

    def __init__(self, bar: rich.progress.Progress, done: int, steps: int, line_seconds: float) -> None:
        self._bar, self._steps, self._line_seconds = bar, steps, line_seconds
        self._task = bar.add_task("starting", total=steps, completed=done)
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._last_line = -float("inf")

    def update(self, step: int, loss: float, tokens: int, tokens_per_s: float) -> None:
        """Show a finished step. The time left is estimated from the median duration of recent steps."""
        self._recent.append(tokens / tokens_per_s)
        left = timedelta(seconds=round(statistics.median(self._recent) * (self._steps - step)))
        figures = f"loss {loss:.4f}  {tokens_per_s:,.0f} tokens/s  {left} left"
        now = time.monotonic()
        self._bar.update(self._task, completed=step, description=figures)
        if self._bar.disable and (now - self._last_line >= self._line_seconds or step == self._steps):
            self._last_line = now
            self._bar.console.out(f"step {step}/{self._steps}  {figures}")


@contextmanager
def showing_progress(terminal: TextIO, done: int, steps: int, line_seconds: float) -> Iterator[Progress]:
    """Yield a `Progress` that draws on `terminal`. In the block, dstrain's messages print above the bar."""
    console = Console(file=terminal, highlight=False, force_terminal=terminal.isatty(), force_jupyter=False)
    columns = ("step", rich.progress.MofNCompleteColumn(), rich.progress.BarColumn(), "{task.description}")
    bar = rich.progress.Progress(
        *columns,
        console=console,
        disable=not console.is_interactive,
        refresh_per_second=2,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    show_messages(logging.INFO, partial(console.out, highlight=False))
    try:
        with bar:
            yield Progress(bar, done, steps, line_seconds)
    finally:
        show_messages()


def printable(text: str, limit: int = 160) -> str:
    """Shorten a user's text to one line of about `limit` characters, with no terminal control characters.

    Example:
        >>> printable("one" + chr(10) + "two")
        'one two'
        >>> printable("abcdefghij", limit=4)
        'ab ... ij'
    """
    line = "".join(character if character.isprintable() else " " for character in text)
    return line if len(line) <= limit else f"{line[: limit // 2]} ... {line[-limit // 2 :]}"
