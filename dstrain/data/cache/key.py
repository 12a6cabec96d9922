"""Compute a cache entry's key: a hash of everything that its tokens depend on."""

import contextlib
import hashlib
import json
import os
import time
from dataclasses import asdict
from pathlib import Path

import xxhash

from dstrain.config.data import Reading
from dstrain.data.fitting import Limits
from dstrain.data.reading import Reader
from dstrain.data.tokens import LAYOUT_FLAGS, Layout
from dstrain.errors import UserError, explaining_os_error
from dstrain.storage.atomic import write_text

VERSION = 5
"""Raise this number whenever the same files and settings would give a different entry."""

LARGE_FILE_BYTES = 64 << 20
SETTLED_SECONDS = 5


def entry_key(reader: Reader, layout: Layout, limits: Limits, cache: Path) -> str:
    """Return the hash of a source's files, reading settings, layout and limits that names its entry.

    `cache` is the cache folder, in which the digests of large files are remembered.
    """
    # Names are part of it, since an extension or a task's file name affects the reading. Folders are not.
    parts = [(part.name, [file_digest(path, cache) for path in part.files]) for part in reader.parts]
    reading = reader.source.model_dump(include={*Reading.model_fields, "task"})
    flags = [bool(getattr(layout, flag, False)) for flag in LAYOUT_FLAGS]
    identity = [VERSION, parts, reading, layout.fingerprint, flags, asdict(limits)]
    return xxhash.xxh3_128_hexdigest(json.dumps(identity, sort_keys=True).encode())


def file_digest(path: Path, cache: Path) -> str:
    """Return a hash of a file's content. A large file's is kept in `cache` until the file is touched."""
    status = path.stat()
    # Any write moves ctime, which cannot be set back; but two writes within a clock tick share one.
    if status.st_size < LARGE_FILE_BYTES or time.time() - status.st_ctime < SETTLED_SECONDS:
        return _hash(path)
    state = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} ".encode()
    note = cache / "digests" / xxhash.xxh3_128_hexdigest(state + os.fsencode(path.resolve()))
    with contextlib.suppress(OSError):
        return note.read_text()
    digest = _hash(path)
    with contextlib.suppress(OSError):  # a read-only cache only costs the time to hash again
        note.parent.mkdir(parents=True, exist_ok=True)
        write_text(note, digest)
    return digest


def _hash(path: Path) -> str:
    with explaining_os_error(f"{path} cannot be read", UserError), path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
