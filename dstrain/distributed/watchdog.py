"""End every rank of a job, with a single error message, when one rank fails, dies or hangs."""

import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from dstrain.distributed.hang_report import write_hang_report
from dstrain.errors import RankLost

RENDEZVOUS_SECONDS = 900.0
"""How long a rank may take to reach the rendezvous. A cold network file system makes imports slow."""
SILENCE_SECONDS = 180.0
"""How long a rank may go without a heartbeat before it counts as dead. Native code can delay its thread."""

_POLL_SECONDS = 0.5
_POLLS_A_BEAT = 4
_PARTING_SECONDS = 10.0
_FAILURE, _LEFT, _HANG, _REPORTED = "failure", "left", "hang", "reported"
_CALLING, _CALLED = "calling", "called"


class Failure(NamedTuple):
    """The message to print for a failed job, and the exit code of its ranks."""

    message: str
    exit_code: int = 1


class Watchdog:
    """Two threads that end this rank's process when the job fails, even from inside a blocked collective.

    One thread sends heartbeats through the store, and watches there for failures and for the next rank's
    heartbeat. The other only keeps time, since a call to a store whose host has frozen never returns. Both
    count polls and read no clock, so a job that was suspended as a whole goes on when it resumes.

    Args:
        store: The key-value store from the rendezvous.
        report: Prints or records the failure. It is called on only one rank.
        size: The number of ranks.
    """

    def __init__(
        self, rank: int, store: dist.Store, report: Callable[[Failure], None], size: int = 1
    ) -> None:
        self._rank, self._size, self._store, self._report = rank, size, store, report
        self.report_folder: Path | None = None
        """The folder for each rank's hang report. With None, the stacks go to standard error."""
        self.before_exit: Callable[[Failure], None] | None = None
        """Called on the first rank to fail, while the others wait: a launcher kills it once one exits."""
        self._limit: float | None = None
        self._hangs = False
        self._without_progress = self._without_answer = 0.0
        self._stopped = threading.Event()
        self._failing = threading.Lock()
        self._listener = threading.Thread(target=self._listen, name="watchdog-store", daemon=True)

    def start(self) -> None:
        # A connection of its own, since a library that waits for a key holds the shared one.
        self._store = self._store.clone()  # type: ignore[attr-defined]
        self._listener.start()
        threading.Thread(target=self._count, name="watchdog-clock", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._listener.join(_PARTING_SECONDS)

    @contextmanager
    def expecting_progress(self, minutes: float) -> Iterator[None]:
        """Fail the job as hung if `minutes` pass in the block without `progress`. Blocks may nest."""
        self.progress()
        outer, self._limit = self._limit, 60 * minutes
        try:
            yield
        finally:
            self.progress()
            self._limit = outer

    def progress(self) -> None:
        """Restart the timer of `expecting_progress`."""
        self._without_progress = 0.0

    def fail(self, failure: Failure) -> NoReturn:
        """Tell all ranks, through the store, that the job has failed, and exit this process. Any thread may.

        Only the first rank to fail reports, since the others' errors follow from its own. All exit with its
        code.
        """
        self._failing.acquire()  # never released: any other thread that fails waits here for the exit
        if self.before_exit:
            self._call_once(partial(self.before_exit, failure))
        mine: list[Any] = [self._rank, *failure]
        first: list[Any] = []
        _within_limit(
            lambda: first.extend(json.loads(self._store.compare_set(_FAILURE, "", json.dumps(mine))))
        )
        if first:
            _within_limit(self._ask_whether_it_hangs)
        if self._hangs:
            _within_limit(lambda: write_hang_report(self._rank, self.report_folder))
            _within_limit(self._wait_for_reports)  # a launcher kills them all once the first has exited
        # If the store is down, its host, rank 0, is usually gone too, so rank 1 reports.
        if first == mine or (not first and self._rank == min(1, self._size - 1)):
            self._report(failure)
        if first:
            _within_limit(self._acknowledge_failure)
        time.sleep(2 * _POLL_SECONDS)  # the reporting rank must finish before a launcher kills it
        os._exit((first or mine)[-1])  # an orderly exit would wait for the collectives in flight

    def _call_once(self, function: Callable[[], None]) -> None:
        """Call `function` if no other rank has got here, and otherwise wait for that rank's call."""
        arrivals: list[int] = []
        _within_limit(lambda: arrivals.append(self._store.add(_CALLING, 1)))
        if arrivals == [1]:
            function()
            _within_limit(lambda: self._store.set(_CALLED, ""))
        elif arrivals:
            _within_limit(self._wait_for_call)

    def _wait_for_call(self) -> None:
        while not self._store.check([_CALLED]):
            time.sleep(_POLL_SECONDS / 5)

    def _fail_as_hung(self, message: str) -> NoReturn:
        self._hangs = True
        _within_limit(lambda: self._store.set(_HANG, ""))
        place = f"{self.report_folder}/hang-rank-*" if self.report_folder else "standard error"
        self.fail(_lost(f"{message} The ranks' stacks are in {place}."))

    def _ask_whether_it_hangs(self) -> None:
        self._hangs |= self._store.check([_HANG])

    def _wait_for_reports(self) -> None:
        self._store.add(_REPORTED, 1)
        while self._store.add(_REPORTED, 0) < self._size:
            time.sleep(_POLL_SECONDS / 5)

    def _acknowledge_failure(self) -> None:
        """Count this rank as informed of the failure. Rank 0 may host the store, so it waits for the rest."""
        self._store.add(_LEFT, 1)
        while self._rank == 0 and self._store.add(_LEFT, 0) < self._size:
            time.sleep(_POLL_SECONDS / 5)

    def _listen(self) -> None:
        neighbour = _Neighbour(self._store, (self._rank + 1) % self._size)
        for poll in itertools.count():
            try:
                if self._store.check([_FAILURE]):
                    self.fail(Failure("Another rank has failed."))
                if poll % _POLLS_A_BEAT == 0:
                    self._store.add(f"beats/{self._rank}", 1)
                    if neighbour.is_silent():
                        self.fail(_gone(neighbour.rank))
            except RuntimeError:
                self.fail(_gone(0))
            self._without_answer = 0.0
            if self._stopped.wait(_POLL_SECONDS):
                return

    def _count(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            self._without_progress += _POLL_SECONDS
            self._without_answer += _POLL_SECONDS
            if self._without_answer > SILENCE_SECONDS:
                self.fail(_gone(0))
            if (limit := self._limit) and self._without_progress > limit:
                message = (
                    f"Rank {self._rank} has made no progress for {limit / 60:g} minutes, so a rank is "
                    "stuck or gone. Run the same command to continue from the last checkpoint; "
                    "if the job is only slow, raise train.timeout_minutes."
                )
                self._fail_as_hung(message)


class _Neighbour:
    """A monitor of the next rank's heartbeat. Each rank watches only one, to keep the store's load low."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self.rank, self._store = rank, store
        self._beats, self._silence = 0, 0.0

    def is_silent(self) -> bool:
        beats = self._store.add(f"beats/{self.rank}", 0)
        self._silence = self._silence + _POLLS_A_BEAT * _POLL_SECONDS if beats == self._beats else 0.0
        self._beats = beats
        return self._silence > (SILENCE_SECONDS if beats else RENDEZVOUS_SECONDS)


def _gone(rank: int) -> Failure:
    return _lost(f"Rank {rank} is gone: it was killed or frozen, or its node is down.")


def _lost(message: str) -> Failure:
    return Failure(message, RankLost(message).exit_code)


def _within_limit(use_store: Callable[[], object]) -> None:
    """Call `use_store` for at most `_PARTING_SECONDS`, ignoring the error of a store that is down."""

    def attempt() -> None:
        with suppress(RuntimeError):
            use_store()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_PARTING_SECONDS)
