"""Show how far tokenising has come, and the time left: a bar on a terminal, or now and then a log line."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

SECONDS_BETWEEN_LINES = 10.0

log = logging.getLogger(__name__)


@contextmanager
def showing_progress(name: str, share_before: float) -> Iterator[Callable[[float], None]]:
    """Show progress under `name`. Yields a function to call with the share done, from 0 to 1.

    `share_before` is what an earlier start has left, which says nothing of this one's speed.
    """
    start = last_line = time.monotonic()
    if 0 < share_before < 1:
        log.info(f"Tokenising {name}: going on from {share_before:.0%}")

    def status(share: float) -> str:
        if share <= share_before:
            return f"{share:.0%}"
        seconds = (time.monotonic() - start) * (1 - share) / (share - share_before)
        return f"{share:.0%}, {timedelta(seconds=round(seconds))} left"

    def write_line(share: float) -> None:
        nonlocal last_line
        # A job of many hours gets fewer lines.
        if time.monotonic() - last_line >= max(SECONDS_BETWEEN_LINES, (last_line - start) / 50):
            last_line = time.monotonic()
            log.info(f"Tokenising {name}: {status(share)}")

    console = Console(stderr=True)
    if not (console.is_terminal and log.isEnabledFor(logging.INFO)):
        yield write_line
        return
    columns = TextColumn("Tokenising {task.fields[name]}", markup=False), BarColumn(), "{task.description}"
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(status(share_before), total=1, name=name)
        bar.update(task, completed=share_before)
        yield lambda share: bar.update(task, completed=share, description=status(share))
