"""Compute a cache entry's key: a hash of everything that its tokens depend on."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import xxhash

from dstrain.config.data import Reading
from dstrain.data.cache.arrays import json_with_checksum, read_json
from dstrain.data.fitting import Limits
from dstrain.data.reading import Reader
from dstrain.data.tokens import LAYOUT_FLAGS, Layout
from dstrain.errors import UserError, explaining_os_error

VERSION = 6
"""Raise this number whenever the same files and settings would give a different entry."""

LARGE_FILE_BYTES = 1 << 18
SETTLED_SECONDS = 5


class HashedFile:
    """A data file with a hash of its content. A large file's is kept in `cache` until the file is touched."""

    def __init__(self, path: Path, cache: Path) -> None:
        self._path, self._cache = path, cache
        status = _status(path)
        self.size = status.st_size
        self._state, self._seen, self._is_settled = _state(status), time.monotonic(), _is_settled(status)
        self.digest = self._digest(status)

    def has_changed(self) -> bool:
        """Return whether the file now has other content than `digest` stands for."""
        status = _status(self._path)
        if _state(status) != self._state:
            self._state, self._seen = _state(status), time.monotonic()
        elif self._is_settled:
            return False
        # A file server's clock may be ahead, so the time for which the state has held counts too.
        is_settled = _is_settled(status) or time.monotonic() - self._seen >= SETTLED_SECONDS
        is_same = self._digest(status) == self.digest
        self._is_settled = is_settled and is_same
        return not is_same

    def _digest(self, status: os.stat_result) -> str:
        if status.st_size < LARGE_FILE_BYTES or not _is_settled(status):
            return _hash(self._path)
        name = xxhash.xxh3_128_hexdigest(_state(status) + os.fsencode(self._path.resolve()))
        note = self._cache / "digests" / f"{name}.json"
        with contextlib.suppress(OSError):
            if digest := read_json(note):
                return digest
        digest = _hash(self._path)
        with contextlib.suppress(OSError):  # a read-only cache only costs the time to hash again
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json_with_checksum(digest))
        return digest


def file_digest(path: Path, cache: Path) -> str:
    """Return a hash of a file's content, which `cache` remembers if the file is large."""
    return HashedFile(path, cache).digest


def entry_key(reader: Reader, files: Sequence[Sequence[HashedFile]], layout: Layout, limits: Limits) -> str:
    """Return the hash of a source's files, reading settings, layout and limits that names its entry.

    `files` has the files of each of the reader's parts.
    """
    # Names are part of it, since an extension or a task's file name affects the reading. Folders are not.
    parts = [
        (part.name, [file.digest for file in own]) for part, own in zip(reader.parts, files, strict=True)
    ]
    reading = reader.source.model_dump(include={*Reading.model_fields, "task"})
    if reading["label_choices"] is None:  # entries from before this setting keep their keys
        del reading["label_choices"]
    flags = [bool(getattr(layout, flag, False)) for flag in LAYOUT_FLAGS]
    identity = [VERSION, parts, reading, layout.fingerprint, flags, asdict(limits)]
    return xxhash.xxh3_128_hexdigest(json.dumps(identity, sort_keys=True).encode())


def _status(path: Path) -> os.stat_result:
    with explaining_os_error(f"{path} cannot be read", UserError):
        return path.stat()


def _state(status: os.stat_result) -> bytes:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} ".encode()


def _is_settled(status: os.stat_result) -> bool:
    """Return whether any further write would change the file's state."""
    # Any write moves ctime, which cannot be set back; but two writes within a clock tick share one.
    return time.time() - status.st_ctime >= SETTLED_SECONDS


def _hash(path: Path) -> str:
    with explaining_os_error(f"{path} cannot be read", UserError), path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
