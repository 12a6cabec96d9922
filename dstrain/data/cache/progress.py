"""Show how far tokenising has come: a bar on a terminal, and a line now and then in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 10.0

log = logging.getLogger(__name__)


@contextmanager
def showing_progress(name: str) -> Iterator[Callable[[float, int], None]]:
    """Show progress under `name`. Yields a function to call with the share done (0 to 1) and the rows."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _line_writer(name)
        return
    columns = (
        TextColumn("Tokenising {task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[rows]:,} rows"),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(name, total=1, rows=0)
        yield lambda share, rows: bar.update(task, completed=share, rows=rows)


def _line_writer(name: str) -> Callable[[float, int], None]:
    last = time.monotonic()

    def write(share: float, rows: int) -> None:
        nonlocal last
        if time.monotonic() - last >= SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            log.info("Tokenising %s: %s", name, f"{share:.0%}, {rows:,} rows")

    return write
