"""Map a function over a stream, in order and in bounded memory, on forked processes."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from dstrain.errors import DstrainError

Item = TypeVar("Item")
Result = TypeVar("Result")

_function: Callable[[Any], Any]


def usable_cores() -> int:
    """Return the number of cores that this process may run on, within any CPU affinity that is set."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def mapper(
    function: Callable[[Item], Result], workers: int
) -> Iterator[Callable[[Iterable[Item]], Iterator[Result]]]:
    """Yield a function that maps `function` over an iterable, in order, on `workers` forked processes.

    With one worker or none, the work is done in this process.
    """
    if workers <= 1:
        yield partial(map, function)
        return
    # Forked workers share the loaded tokenizer; spawned ones would each import transformers again.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
    try:
        pool.submit(int).result()  # fork now, before the caller starts threads
        yield partial(_map_ahead, pool, 2 * workers)
    except BrokenProcessPool:
        raise DstrainError(
            "A tokenising process died, perhaps for lack of memory. Lower data.workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _map_ahead(pool: ProcessPoolExecutor, ahead: int, items: Iterable[Any]) -> Iterator[Any]:
    pending: deque[Future] = deque()
    for item in items:
        pending.append(pool.submit(_call, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):  # the parent acts on these
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
