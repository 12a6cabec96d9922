"""Keep dstrain's messages on the terminal, and every library's chatter in a log file."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO


class _Handler(logging.Handler):
    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        self._write(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def show_messages(level: int = logging.INFO, write: Callable[[str], object] | None = None) -> None:
    """Send what dstrain logs to `write`, or to standard error."""
    logger = logging.getLogger("dstrain")
    logger.handlers = [_Handler(write or (lambda line: print(line, file=sys.stderr, flush=True)))]
    logger.setLevel(level)
    logger.propagate = False


@contextmanager
def diverted_to(log_file: Path) -> Iterator[TextIO]:
    """Point standard output and error at a file, for native code too. Yields the real standard error."""
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    terminal = os.fdopen(os.dup(2), "w", buffering=1, encoding=sys.stderr.encoding, errors="replace")
    with terminal, log_file.open("ab") as log:
        _redirect(dict.fromkeys(originals, log.fileno()))
        try:
            yield terminal
        finally:
            _redirect(originals)
            for copy in originals.values():
                os.close(copy)


def _redirect(targets: dict[int, int]) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # a full disk must not keep the terminal from coming back
            stream.flush()
    for descriptor, target in targets.items():
        os.dup2(target, descriptor)
