"""Find a source's cache entry, or build and publish it.

An entry appears by one rename and is never changed, so any number of jobs may race for it. The lock only
spares them the work: it may be local to a node, or not supported at all.
"""

import contextlib
import errno
import fcntl
import logging
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from dstrain.data.cache.build import build_entry
from dstrain.data.cache.entry import Entry
from dstrain.data.cache.key import entry_key
from dstrain.data.fitting import Limits
from dstrain.data.reading import Reader
from dstrain.data.tokens import Layout
from dstrain.errors import UserError
from dstrain.storage.atomic import discard, partial_path, sync

ABANDONED_SECONDS = 3600

log = logging.getLogger(__name__)


def cache_folder(setting: str | None) -> Path:
    """Return the token cache's folder: `data.cache_dir`, else $DSTRAIN_CACHE, else the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dstrain")
    return Path(setting or os.environ.get("DSTRAIN_CACHE") or default).expanduser()


def cached_entry(reader: Reader, layout: Layout, limits: Limits, cache: Path, workers: int | None) -> Entry:
    """Return the cache entry of the reader's source, tokenising the source first if `cache` lacks it.

    `workers` is the number of tokenising processes. None chooses it from the size of the files.
    """
    key = entry_key(reader, layout, limits, cache)
    folder = cache / "tokens" / key
    if (entry := _open(folder)) is not None:
        return entry
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked(folder, reader.source.path):
            if (entry := _open(folder)) is not None:
                return entry
            with _publishing(folder) as partial:
                build_entry(partial, reader, layout, limits, workers)
                if entry_key(reader, layout, limits, cache) != key:
                    raise UserError(f"{reader.source.path} changed while it was read. Start again.")
        return Entry(folder)
    except OSError as error:
        raise UserError(
            f"The token cache {cache} cannot be written: {error.strerror}. "
            "Set data.cache_dir or DSTRAIN_CACHE to a folder with room that you may write to."
        ) from None


def _open(folder: Path) -> Entry | None:
    try:
        return Entry(folder)
    except (OSError, ValueError):
        return None


@contextlib.contextmanager
def _locked(folder: Path, name: str) -> Iterator[None]:
    """Hold a POSIX lock, which ends with its process and is not passed on to forked workers."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            lock = stack.enter_context(folder.with_suffix(".lock").open("ab"))
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another process to tokenise %s", name)
                fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _publishing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `folder`, unless another builder gets there first."""
    _remove_abandoned(folder.parent)
    partial = partial_path(folder)
    partial.mkdir()
    try:
        yield partial
        for path in [*partial.iterdir(), partial]:
            sync(path)
        if folder.exists() and _open(folder) is None:  # a purge of scratch space has left a part of it
            with contextlib.suppress(FileNotFoundError):
                discard(folder)
        try:
            partial.rename(folder)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """Delete the partial entries of killed builders, by age: a lock held on another node may not show."""
    for partial in parent.glob(".*.partial"):
        with contextlib.suppress(OSError):
            last_write = max(path.stat().st_mtime for path in [partial, *partial.iterdir()])
            if time.time() - last_write > ABANDONED_SECONDS:
                shutil.rmtree(partial)
