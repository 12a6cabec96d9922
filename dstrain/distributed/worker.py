"""Run one rank of a job: rendezvous, call the job's function, and turn any error into one message."""

import gc
import itertools
import logging
import os
import pkgutil
import re
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dstrain.distributed import slurm
from dstrain.distributed.console import show_messages
from dstrain.distributed.identity import Identity
from dstrain.distributed.memory import use_huge_pages
from dstrain.distributed.signals import STOP_SIGNALS, Signals, handling
from dstrain.errors import DstrainError, Interrupted, RankLost, first_line

if TYPE_CHECKING:
    from torch.distributed import Store

    from dstrain.distributed.watchdog import Failure

_launches = itertools.count()
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited|Failed to recv")


class Job(NamedTuple):
    """A function to call on every rank, with its arguments, in a form that can be sent as JSON."""

    function: str
    """`package.module:function`. It is called on every rank with the `Ranks`, and returns JSON values."""
    arguments: dict[str, Any]
    """The function's keyword arguments, as JSON values."""


@contextmanager
def gc_paused() -> Iterator[None]:
    """Turn off the garbage collector during slow imports, where its passes would take a fifth of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def run_rank(
    job: Job, identity: Identity, report: Callable[["Failure"], None], rendezvous: Path | None
) -> Any:
    """Run `job` as the rank `identity`, with signal handlers and a watchdog, and return the job's result.

    If any rank fails after the rendezvous, the watchdog ends this process, and the call does not return.

    Args:
        report: Prints or records the failure. It is called on only one rank.
        rendezvous: A file through which local ranks rendezvous, or None to use MASTER_ADDR and MASTER_PORT.
    """
    use_huge_pages()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or every rank prints a stack for a lost peer
    show_messages(logging.INFO if identity.rank == 0 else logging.CRITICAL)
    signals = Signals()
    with signals.installed():  # before the slow imports, during which a signal would be fatal
        # There is nothing to save yet, and no handler could interrupt the wait for the others.
        with handling(STOP_SIGNALS, signal.SIG_DFL), gc_paused():
            from dstrain.data.cache.sharing import sharing
            from dstrain.distributed.ranks import Ranks
            from dstrain.distributed.watchdog import Failure, Watchdog

            store = _rendezvous(identity, rendezvous)
            watchdog = Watchdog(identity.rank, store, report, identity.size)
            watchdog.start()
        try:
            slurm.warn_if_idle(identity.size)
            ranks = Ranks(identity, store, signals, watchdog)
            with gc_paused():
                work = pkgutil.resolve_name(job.function)
            with sharing(identity.rank, identity.size):
                result = work(ranks, **job.arguments)
            ranks.disconnect()
        except (Exception, Interrupted) as error:
            signals.defer_from_now()  # the launcher's SIGTERM must not replace the message
            cause = _as_rank_lost(error, identity.rank) or error
            watchdog.fail(Failure(_describe(cause, identity.rank), getattr(cause, "exit_code", 1)))
        return result


def _rendezvous(identity: Identity, rendezvous: Path | None) -> "Store":
    """Return the ranks' shared store. Local ranks use a file: a TCP store listens on every interface."""
    import torch.distributed as dist

    if rendezvous:
        return dist.FileStore(str(rendezvous), -1)
    # The store outlives a job when a script runs several, or when torchrun restarts the ranks.
    prefix = f"dstrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_launches)}"
    return dist.PrefixStore(prefix, _network_store(identity))


@cache
def _network_store(identity: Identity) -> "Store":
    import torch.distributed as dist

    from dstrain.distributed.watchdog import RENDEZVOUS_SECONDS

    try:
        timeout = timedelta(seconds=RENDEZVOUS_SECONDS)
        store, _, _ = next(dist.rendezvous("env://", identity.rank, identity.size, timeout=timeout))
    except RuntimeError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RankLost(
            f"Rank {identity.rank} cannot reach the others at {address} ({first_line(error)}). "
            "MASTER_ADDR and MASTER_PORT choose another place."
        ) from None
    return store


def _as_rank_lost(error: BaseException, rank: int) -> RankLost | None:
    if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
        return RankLost(
            f"Rank {rank} lost contact with another rank, which was killed or whose node is down."
        )
    return None


def _describe(error: BaseException, rank: int) -> str:
    """Return the user's message for an error: advice if the cause is a known one, or else the traceback."""
    if isinstance(error, DstrainError | Interrupted):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        return f"Rank {rank}: {error}"
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
        return (
            f"Rank {rank} ran out of memory. Lower train.micro_batch_tokens, set "
            "train.gradient_checkpointing=true or deepspeed=zero3_offload, or use more ranks."
        )
    if "Duplicate GPU detected" in str(error):
        return f"Rank {rank} shares its GPU with another rank. Start one rank for each GPU."
    return f"Rank {rank} failed.\n{''.join(traceback.format_exception(error)).rstrip()}"
