"""When one rank fails, dies or hangs, end them all, with one message."""

import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from dstrain.distributed.hang_report import write_hang_report

RENDEZVOUS_SECONDS = 900.0
"""How long a rank may take to turn up. A cold network file system makes imports slow."""
SILENCE_SECONDS = 180.0
"""How long a rank's heartbeat may stand still. Native code can hold its thread up for a while."""

_POLL_SECONDS = 0.5
_POLLS_A_BEAT = 4
_PARTING_SECONDS = 10.0
_FAILURE, _LEFT, _HANG, _REPORTED = "failure", "left", "hang", "reported"
_GONE = "is gone: it was killed or frozen, or its node is down."


class Failure(NamedTuple):
    message: str
    exit_code: int = 1


class Watchdog:
    """Threads on each rank that end its process, even from inside a collective that will never return.

    One talks to the store, and the other only counts, since a store whose host has frozen never answers.
    They count polls and read no clock, so a job that was suspended as a whole goes on when it wakes.
    """

    def __init__(
        self, rank: int, store: dist.Store, report: Callable[[Failure], None], size: int = 1
    ) -> None:
        self._rank, self._size, self._store, self._report = rank, size, store, report
        self.report_folder: Path | None = None
        """Where each rank leaves its stacks if the job hangs."""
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
        """In this block, `progress` must be called at least this often. Blocks may nest."""
        self.progress()
        outer, self._limit = self._limit, 60 * minutes
        try:
            yield
        finally:
            self.progress()
            self._limit = outer

    def progress(self) -> None:
        self._without_progress = 0.0

    def fail(self, failure: Failure) -> NoReturn:
        """End the job. Only the first rank to fail speaks, since the others' errors follow from its own."""
        self._failing.acquire()  # for good: any other thread that fails waits here for the end
        mine: list[Any] = [self._rank, *failure]
        first: list[Any] = []
        _within_limit(
            lambda: first.extend(json.loads(self._store.compare_set(_FAILURE, "", json.dumps(mine))))
        )
        if first:
            _within_limit(self._ask_whether_it_hangs)
        if self._hangs:
            _within_limit(lambda: write_hang_report(self._rank, self.report_folder))
            _within_limit(self._wait_for_reports)  # a launcher kills them all once the first has spoken
        # Without a store there is no first, and no rank 0 either as a rule.
        if first == mine or (not first and self._rank == min(1, self._size - 1)):
            self._report(failure)
        if first:
            _within_limit(self._part)
        time.sleep(2 * _POLL_SECONDS)  # the speaker must be done before a launcher kills it
        os._exit((first or mine)[-1])  # an orderly exit would wait for the collectives in flight

    def _fail_as_hung(self, message: str) -> NoReturn:
        self._hangs = True
        _within_limit(lambda: self._store.set(_HANG, ""))
        place = f"{self.report_folder}/hang-rank-*" if self.report_folder else "standard error"
        self.fail(Failure(f"{message} The ranks' stacks are in {place}."))

    def _ask_whether_it_hangs(self) -> None:
        self._hangs |= self._store.check([_HANG])

    def _wait_for_reports(self) -> None:
        self._store.add(_REPORTED, 1)
        while self._store.add(_REPORTED, 0) < self._size:
            time.sleep(_POLL_SECONDS / 5)

    def _part(self) -> None:
        """Rank 0 may host the store, so it stays until the others have learnt of the failure."""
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
                        self.fail(Failure(f"Rank {neighbour.rank} {_GONE}"))
            except RuntimeError:
                self.fail(Failure(f"Rank 0 {_GONE}"))
            self._without_answer = 0.0
            if self._stopped.wait(_POLL_SECONDS):
                return

    def _count(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            self._without_progress += _POLL_SECONDS
            self._without_answer += _POLL_SECONDS
            if self._without_answer > SILENCE_SECONDS:
                self.fail(Failure(f"Rank 0 {_GONE}"))
            if (limit := self._limit) and self._without_progress > limit:
                message = (
                    f"Rank {self._rank} has made no progress for {limit / 60:g} minutes, so a rank is "
                    "stuck or gone. Run the same command to continue from the last checkpoint; "
                    "if the job is only slow, raise train.timeout_minutes."
                )
                self._fail_as_hung(message)


class _Neighbour:
    """Each rank follows the heartbeat of the next, which keeps the load on the store low."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self.rank, self._store = rank, store
        self._beats, self._silence = 0, 0.0

    def is_silent(self) -> bool:
        beats = self._store.add(f"beats/{self.rank}", 0)
        self._silence = self._silence + _POLLS_A_BEAT * _POLL_SECONDS if beats == self._beats else 0.0
        self._beats = beats
        return self._silence > (SILENCE_SECONDS if beats else RENDEZVOUS_SECONDS)


def _within_limit(use_store: Callable[[], object]) -> None:
    """Give up on a store that is down or does not answer."""

    def attempt() -> None:
        with suppress(RuntimeError):
            use_store()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_PARTING_SECONDS)
