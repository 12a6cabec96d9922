"""Record stop and time-limit signals, so that the training loop can act on them between steps."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from dstrain.errors import Interrupted

TIME_LIMIT_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
"""The signals that announce the job's time limit: the run saves a checkpoint, and its Slurm job requeues."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
"""The signals that ask the job to stop: the run saves a checkpoint, and only a pre-empted job requeues."""


def block_time_limit_signals() -> None:
    """Keep time-limit signals pending until `Signals.installed`. Unhandled, one would kill the process."""
    signal.pthread_sigmask(signal.SIG_BLOCK, TIME_LIMIT_SIGNALS)


@contextmanager
def handling(numbers: Iterable[signal.Signals], handler: Any) -> Iterator[None]:
    """Install `handler` for the signals `numbers` in the block, and let any pending ones through.

    Only the main thread can handle signals, so on any other this does nothing. A signal that the block has
    set to be ignored stays so.
    """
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
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, earlier)


class Signals:
    """A rank's signal handler, which collects the signals that arrive in `received`.

    A time-limit signal is only recorded. The first stop signal also raises `Interrupted`, unless it is
    deferred.
    """

    def __init__(self) -> None:
        self.received: set[signal.Signals] = set()
        self.deferring = False
        """Whether stop signals are only recorded, as they are in the training loop."""
        self.has_saved = False
        """Whether the loop has saved after a signal, and is only finishing a validation."""

    def installed(self) -> AbstractContextManager[None]:
        """Return a context manager in which this object handles the stop and time-limit signals."""
        return handling((*TIME_LIMIT_SIGNALS, *STOP_SIGNALS), self._handle)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Only record stop signals during the block, so that the training loop can save before it stops.

        Outside the block there is nothing to save, so a stop signal raises `Interrupted` at once.
        """
        self.deferring = True
        try:
            yield
        finally:
            self.deferring = False

    def defer_from_now(self) -> None:
        """Only record stop signals from now on, for a rank that is about to exit anyway."""
        self.deferring = True

    def _handle(self, number: int, frame: object) -> None:
        # Slurm may send SIGTERM twice, and Ctrl-C reaches a rank both directly and through its parent.
        is_repeat = bool(self.received.intersection(STOP_SIGNALS))
        self.received.add(signal.Signals(number))
        if number in STOP_SIGNALS and not (self.deferring or is_repeat):
            raise Interrupted(number)
