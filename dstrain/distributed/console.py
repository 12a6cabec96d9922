"""Route output, so that dstrain's messages reach the terminal and other libraries' go to a log file."""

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
    """Send dstrain's log messages of `level` and above to `write`, or by default to standard error."""
    logger = logging.getLogger("dstrain")
    logger.handlers = [_Handler(write or (lambda line: print(line, file=sys.stderr, flush=True)))]
    logger.setLevel(level)
    logger.propagate = False


@contextmanager
def without_messages(package: str = "dstrain") -> Iterator[None]:
    """Drop a package's notes and warnings during the block."""
    logger = logging.getLogger(package)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def redirected_output(log_file: Path) -> Iterator[TextIO]:
    """Append standard output and error to `log_file` during the block, and yield the original standard error.

    The file descriptors are redirected, so the output of native code goes there too.
    """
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
