"""Keep what takes a pass over all of a corpus, such as its caps, so that only the first start makes it."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from dstrain.data.cache.arrays import Damaged, StoredArray, json_with_checksum, writing_array
from dstrain.data.cache.entry import MANIFEST, is_published, read_manifest
from dstrain.data.cache.publishing import publish, writing_cache
from dstrain.data.cache.sharing import locked
from dstrain.storage.atomic import drafting

VERSION = 1
"""Raise this number whenever the same entries and settings would give other results."""
VERIFIED_BYTES = 64 << 20


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Derived:
    """A place in the cache's `indexes` folder. Without a `cache`, results are computed and held in memory."""

    cache: Path | None = None
    key: str = ""
    """A hash of all that the results depend on."""

    def given(self, *inputs: Any) -> Self:
        """Return the place for results that also depend on these JSON values."""
        return replace(self, key=xxhash.xxh3_128_hexdigest(json.dumps([VERSION, self.key, inputs]).encode()))

    def value(self, name: str, compute: Callable[[], Any]) -> Any:
        """Return the JSON value that `compute` gives. `name` says in a few words what it is."""
        folder = self._folder(name, lambda draft: compute())
        try:
            return compute() if folder is None else read_manifest(folder)
        except Damaged:
            if folder is None or is_published(folder):
                raise
        return self.value(name, compute)

    def arrays(
        self, name: str, compute: Callable[[], Iterable[Iterable[np.ndarray]]], dtype: type = np.int64
    ) -> Sequence[np.ndarray | StoredArray]:
        """Return an array for each stream of blocks that `compute` gives."""
        kind = np.dtype(dtype).newbyteorder("<")

        def write(draft: Path) -> list[int]:
            ends = [0]
            with writing_array(draft / "numbers.bin", kind) as writer:
                for blocks in compute():
                    for block in blocks:
                        writer.append(block)
                    ends.append(writer.count)
            return ends

        if (folder := self._folder(name, write)) is None:
            return [np.concatenate([np.empty(0, kind), *map(np.copy, blocks)]) for blocks in compute()]
        try:
            ends = read_manifest(folder)
            whole = StoredArray(folder / "numbers.bin", kind, ends[-1])
            if whole.nbytes <= VERIFIED_BYTES:
                whole.verify()
        except Damaged:
            if is_published(folder):
                raise
            return self.arrays(name, compute, dtype)
        return [whole.window(start, stop) for start, stop in pairwise(ends)]

    def _folder(self, name: str, write: Callable[[Path], Any]) -> Path | None:
        """Return the folder of a result, or None if it cannot be stored. `write` returns its manifest."""
        if self.cache is None:
            return None
        folder = self.cache.absolute() / "indexes" / self.given(name).key
        if is_published(folder):
            return folder
        if not os.access(folder.parent if folder.parent.exists() else self.cache, os.W_OK):
            log.warning(f"The token cache {self.cache} is read-only, so each start works out {name} again.")
            return None
        log.info(f"Working out {name}, once for these settings.")
        with writing_cache(self.cache):
            folder.parent.mkdir(exist_ok=True)
            with locked(folder.with_suffix(".lock")), drafting(folder) as draft:
                if not is_published(folder):
                    draft.mkdir()
                    (draft / MANIFEST).write_text(json_with_checksum(write(draft)))
                    publish(draft, folder, durable=True)
        return folder
