"""Find each source's cache entry, and build those that are missing, together with a job's other ranks."""

import contextlib
import logging
import os
import shutil
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from dstrain.data.cache.build import EntryBuilder
from dstrain.data.cache.entry import Entry, open_entry
from dstrain.data.cache.key import file_digest
from dstrain.data.cache.progress import showing_progress
from dstrain.data.cache.publishing import writing_cache
from dstrain.data.cache.shards import Shard, ShardReader
from dstrain.data.cache.sharing import is_shared, most_workers, own_first
from dstrain.data.cache.workers import mapper
from dstrain.data.fitting import Limits
from dstrain.data.reading import Reader
from dstrain.data.tokens import Layout
from dstrain.storage.atomic import remove_abandoned

VERIFIED_BYTES = 256 << 20
"""How much of the cache each start reads whole, so that damage there is rebuilt before any step."""
BYTES_PER_WORKER = 1 << 21
LARGE_BYTES = 1 << 30
"""The size of data from which each stage takes long enough to be announced."""
SECONDS_BETWEEN_LOOKS = 10.0
ABANDONED_SECONDS = 14 * 24 * 3600

log = logging.getLogger(__name__)


def cache_folder(setting: str | None) -> Path:
    """Return the token cache's folder: `data.cache_dir`, else $DSTRAIN_CACHE, else the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dstrain")
    return Path(setting or os.environ.get("DSTRAIN_CACHE") or default).expanduser()


def cached_entries(
    readers: Sequence[Reader], layout: Layout, limits: Limits, cache: Path, workers: int | None
) -> list[Entry]:
    """Return each reader's cache entry, tokenising first the sources that `cache` lacks or has damaged.

    `workers` is the number of tokenising processes. None chooses it from the size of the files.
    """
    if is_shared():  # each rank hashes other files first, and finds the rest remembered
        for path in own_first([path for reader in readers for part in reader.parts for path in part.files]):
            file_digest(path, cache)
    builders = [EntryBuilder(reader, layout, limits, cache) for reader in readers]
    entries: dict[Path, Entry] = {}
    missing, unverified = [], VERIFIED_BYTES
    for folder, builder in {builder.folder: builder for builder in builders}.items():
        existed = folder.exists()
        if (entry := open_entry(folder, unverified)) is not None:
            entries[folder] = entry
            unverified -= entry.nbytes * (entry.nbytes <= unverified)
            continue
        if existed:
            log.warning(f"The token cache of {builder.reader.source.path} is damaged, and is made again.")
        missing.append(builder)
    if missing:
        with writing_cache(cache):
            _build(missing, cache, workers)
        entries |= {builder.folder: Entry(builder.folder) for builder in missing}
    return [entries[builder.folder] for builder in builders]


def _build(builders: Sequence[EntryBuilder], cache: Path, workers: int | None) -> None:
    (cache / "tokens").mkdir(parents=True, exist_ok=True)
    _remove_abandoned(cache, {builder.folder.name for builder in builders})
    name = Path(builders[0].reader.source.path).name if len(builders) == 1 else f"{len(builders):,} sources"
    announce = log.info if sum(builder.size for builder in builders) > LARGE_BYTES else log.debug
    for builder in builders:
        builder.begin()
    announce(f"Cutting {name} into parts.")
    for builder, part in own_first([(b, part) for b in builders for part in range(len(b.reader.parts))]):
        builder.cut(part)
    _tokenise(builders, name, workers)
    announce(f"Joining the parts of {name}.")
    for builder in [builder for builder in own_first(builders) if not builder.join(wait=False)]:
        log.info(f"Waiting for another process to finish {builder.reader.source.path}")
        builder.join(wait=True)


def _tokenise(builders: Sequence[EntryBuilder], name: str, workers: int | None) -> None:
    """Tokenise every shard that no other process has made or is making."""

    def finished() -> set[tuple[int, Shard]]:
        return {(number, shard) for number, own in enumerate(builders) for shard in own.finished_shards()}

    shards = [(number, shard) for number, builder in enumerate(builders) for shard in sorted(builder.shards)]
    done, total = finished(), sum(shard.size for _, shard in shards) or 1
    todo = [task for task in own_first(shards) if task not in done]
    size_done = sum(shard.size for _, shard in done)
    workers = workers or min((total - size_done) // BYTES_PER_WORKER, most_workers(), len(todo))
    with (
        mapper(partial(_tokenise_shard, builders, ShardReader()), workers) as tokenise,
        showing_progress(name, size_done / total) as show,
    ):
        last_look = time.monotonic()
        for task, is_done in zip(todo, tokenise(todo), strict=True):
            new = {task} if is_done else set()
            if is_shared() and time.monotonic() - last_look >= SECONDS_BETWEEN_LOOKS:
                new, last_look = new | finished(), time.monotonic()
            size_done += sum(shard.size for _, shard in new - done)
            done |= new
            show(size_done / total)


def _tokenise_shard(builders: Sequence[EntryBuilder], reader: ShardReader, task: tuple[int, Shard]) -> bool:
    return builders[task[0]].tokenise(task[1], reader)


def _remove_abandoned(cache: Path, wanted: set[str]) -> None:
    """Delete the shards of a source that nobody has gone on with, as after a mistake in its file."""
    remove_abandoned(cache / "tokens")
    for folder in (cache / "parts").glob("*"):
        with contextlib.suppress(OSError):
            if folder.name not in wanted and time.time() - folder.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(folder)
