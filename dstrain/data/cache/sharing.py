"""Spread the work on the token cache over a job's ranks, with no messages between them.

Each rank goes through all the work, but begins at its own place and skips what is done. Locks only spare
repeated work: they may be local to a node, or not supported at all.
"""

import errno
import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, TypeVar

from dstrain.data.cache.workers import usable_cores

Item = TypeVar("Item")

MOST_WORKERS_ALONE = 8  # a command without ranks often runs on a login node
MOST_WORKERS_OF_A_RANK = 32


class Share(NamedTuple):
    """This process's place among those that tokenise together."""

    rank: int = 0
    ranks: int = 1
    workers: int | None = None


_share = ContextVar("share", default=Share())  # noqa: B039 (a tuple)


@contextmanager
def sharing(rank: int, ranks: int) -> Iterator[None]:
    """In the block, share any tokenising with the job's other ranks."""
    threads = os.environ.get("OMP_NUM_THREADS", "") if ranks > 1 else ""  # a rank's share of its node
    cores = min(int(threads), usable_cores()) if threads.isdecimal() else usable_cores()
    token = _share.set(Share(rank, ranks, min(cores, MOST_WORKERS_OF_A_RANK)))
    try:
        yield
    finally:
        _share.reset(token)


def is_shared() -> bool:
    """Return whether other ranks work on the same data."""
    return _share.get().ranks > 1


def most_workers() -> int:
    """Return the number of tokenising processes that this process has cores for."""
    return _share.get().workers or min(usable_cores(), MOST_WORKERS_ALONE)


def own_first(items: Sequence[Item]) -> list[Item]:
    """Return all the items, rotated so that this rank's share comes first."""
    share = _share.get()
    start = len(items) * share.rank // share.ranks
    return [*items[start:], *items[:start]]


@contextmanager
def locked(path: Path, number: int = 0, wait: bool = True) -> Iterator[bool]:
    """Hold the lock `number` of a lock file. Without `wait`, yields False if another process has it.

    It is a POSIX lock, which ends with its process and is not passed on to forked workers.
    """
    with ExitStack() as stack:
        is_free = True
        with suppress(OSError):
            file = stack.enter_context(path.open("ab"))
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, number)
            except OSError as error:
                is_free = error.errno not in (errno.EAGAIN, errno.EACCES)
        yield is_free
