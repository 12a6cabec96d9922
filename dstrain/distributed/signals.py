"""Signals become requests, which the loop reads between steps."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from dstrain.errors import Interrupted

TIME_LIMIT_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
"""The time limit is near: save, and come back."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
"""Save, and stay away."""


def block_time_limit_signals() -> None:
    """A warning would kill a process that has no handler yet. Held back, it waits for `Signals.installed`."""
    signal.pthread_sigmask(signal.SIG_BLOCK, TIME_LIMIT_SIGNALS)


@contextmanager
def handling(numbers: Iterable[signal.Signals], handler: Any) -> Iterator[None]:
    """Handle the signals in this block, those that were held back too. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.signal(number, handler) for number in numbers}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, previous)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class Signals:
    def __init__(self) -> None:
        self.received: set[signal.Signals] = set()
        self._deferring = False

    def installed(self) -> AbstractContextManager[None]:
        return handling((*TIME_LIMIT_SIGNALS, *STOP_SIGNALS), self._handle)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Outside this block there is nothing to save, so a stop signal acts at once."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    def defer_from_now(self) -> None:
        """For a rank that is about to leave anyway."""
        self._deferring = True

    def _handle(self, number: int, frame: object) -> None:
        # Slurm may send SIGTERM twice, and Ctrl-C reaches a rank both directly and through its parent.
        is_repeat = bool(self.received.intersection(STOP_SIGNALS))
        self.received.add(signal.Signals(number))
        if number in STOP_SIGNALS and not (self._deferring or is_repeat):
            raise Interrupted(number)
