"""Arrays and JSON values on disk with checksums, which every read checks.

An array's file holds its items, and then a checksum for each page of them. It is read with `pread` and not
mapped, so a process holds none of it in memory, and keeps few files open.
"""

import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_hexdigest, xxh3_128

from dstrain.errors import DstrainError, explaining_os_error

PAGE = 4096
OPEN_FILES = 128
BLOCK = 1 << 17
"""The number of items that a pass over an array handles at once."""
DAMAGE_MARK = "damaged"
"""The name of a file that tells the next start to make its folder again."""

_SUM = 8
_NEAR_BYTES = 1 << 16
_BEFORE_SUM, _AFTER_SUM = b'{"checksum": "', b'", "content": '


class Damaged(DstrainError):
    """A file of the token cache is missing, or does not hold what was written."""


def damaged(path: Path, cause: str) -> Damaged:
    """Mark the folder of `path` to be made again, and return the error for the caller to raise."""
    advice = "The same command makes it again, and goes on."
    try:
        (path.parent / DAMAGE_MARK).touch()
    except FileNotFoundError:
        pass
    except OSError:
        advice = f"Have {path.parent} deleted, or choose another data.cache_dir."
    return Damaged(f"The token cache is damaged: {path} {cause}. {advice}")


class ArrayWriter:
    """Appends items to an array's file. `writing_array` gives one."""

    def __init__(self, file: IO[bytes], sums: IO[bytes], dtype: np.dtype) -> None:
        self._file, self._sums, self._dtype = file, sums, dtype
        self._open_page, self._pages = b"", 0
        self.count = 0
        self.digest = xxh3_128()
        """A hash of the content, which is complete once the file is closed."""

    def append(self, items: np.ndarray) -> None:
        content = items.astype(self._dtype, copy=False).tobytes()
        self._file.write(content)
        self.count += len(items)
        content = self._open_page + content
        whole = len(content) - len(content) % PAGE
        self._add_sums(memoryview(content)[:whole])
        self._open_page = content[whole:]

    def close(self) -> None:
        self._add_sums(self._open_page)
        self._sums.seek(0)
        shutil.copyfileobj(self._sums, self._file)

    def _add_sums(self, pages: bytes | memoryview) -> None:
        sums = _checksums(pages, self._pages)
        self._sums.write(sums)
        self.digest.update(sums)
        self._pages += len(sums) // _SUM


@contextmanager
def writing_array(path: Path, dtype: np.dtype) -> Iterator[ArrayWriter]:
    """Create an array's file. It is complete after the block."""
    with path.open("wb") as file, tempfile.SpooledTemporaryFile(1 << 20, dir=str(path.parent)) as sums:
        yield (writer := ArrayWriter(file, sums, dtype))
        writer.close()


def _checksums(pages: bytes | memoryview, first: int) -> bytes:
    """Hash each page with its number as the seed, so that a page in the wrong place is found too."""
    if 0 < len(pages) <= PAGE:
        return xxh3_64_digest(pages, first)
    starts, view = range(0, len(pages), PAGE), memoryview(pages)
    return b"".join([xxh3_64_digest(view[at : at + PAGE], page) for page, at in enumerate(starts, first)])


class StoredArray:
    """A read-only array in a file. A number, a slice or an array of numbers indexes it, as in NumPy.

    The constructor and every read raise `Damaged` if what they see of the file is not what was written.
    """

    def __init__(self, path: Path, dtype: np.dtype, count: int) -> None:
        self.path, self.dtype = path, dtype
        self.nbytes = count * dtype.itemsize
        self._items = range(count)
        self._file = _File(path)
        with _reading(path):
            if path.stat().st_size != self.nbytes + -(-self.nbytes // PAGE) * _SUM:
                raise damaged(path, "has the wrong size")

    def window(self, start: int, stop: int) -> Self:
        """Return the items from `start` to `stop` as an array of their own, without reading them."""
        window = copy(self)
        window._items = self._items[start:stop]
        return window

    def __len__(self) -> int:
        return len(self._items)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype)

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, slice):
            items = self._items[which]
            return self._read(items.start, len(items))
        if isinstance(which, np.ndarray):
            return self._gather(which)
        return self._read(self._items[which], 1)[0]

    def blocks(self, size: int = BLOCK) -> Iterator[np.ndarray]:
        """Yield all the items, `size` at a time."""
        return (self[start : start + size] for start in range(0, len(self), size))

    def verify(self) -> None:
        """Check all the items."""
        for _ in self.blocks((4 << 20) // self.dtype.itemsize):
            pass

    def _gather(self, numbers: np.ndarray) -> np.ndarray:
        """Read the items with these numbers, with one call for those that lie close together."""
        order = np.argsort(numbers, kind="stable")
        rising, opaque = numbers[order], np.dtype((np.void, self.dtype.itemsize))  # much faster to copy
        edges = np.flatnonzero(np.diff(rising // (_NEAR_BYTES // self.dtype.itemsize), prepend=-1))
        items = np.empty(len(numbers), opaque)
        for first, stop in pairwise([*edges.tolist(), len(numbers)]):
            near = rising[first:stop]
            items[order[first:stop]] = self[near[0] : near[-1] + 1].view(opaque)[near - near[0]]
        return items.view(self.dtype)

    def _read(self, first: int, count: int) -> np.ndarray:
        if not count:
            return np.empty(0, self.dtype)
        page, offset = divmod(first * self.dtype.itemsize, PAGE)
        pages = -(-(offset + count * self.dtype.itemsize) // PAGE)
        try:
            descriptor = _opened(self._file)
            content = _pread(descriptor.number, min(pages * PAGE, self.nbytes - page * PAGE), page * PAGE)
            sums = os.pread(descriptor.number, pages * _SUM, self.nbytes + page * _SUM)
        except OSError:
            with _reading(self.path):
                raise
        if not content or _checksums(content, page) != sums:
            raise damaged(self.path, "fails its checksum")
        return np.frombuffer(content, self.dtype, count, offset)


class _File:
    """A path that equals only itself, so that a file that was made again is opened again."""

    def __init__(self, path: Path) -> None:
        self.path = path


class _Descriptor:
    """An open file, which is closed once nothing uses it."""

    def __init__(self, file: _File) -> None:
        self.number = os.open(file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


_opened = lru_cache(OPEN_FILES)(_Descriptor)


def _pread(descriptor: int, size: int, offset: int) -> bytes:
    content = os.pread(descriptor, size, offset)
    while len(content) < size and (more := os.pread(descriptor, size - len(content), offset + len(content))):
        content += more  # one call reads at most 2 GiB
    return content


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Take a missing file for damage. Other errors may pass, and must not cost hours of tokenising."""
    with explaining_os_error(f"{path} cannot be read"):
        try:
            yield
        except FileNotFoundError:
            raise damaged(path, "is missing") from None


def json_with_checksum(value: Any) -> str:
    """Return the text of a JSON file that holds `value` and its checksum."""
    content = json.dumps(value).encode()
    return b"".join([_BEFORE_SUM, xxh3_64_hexdigest(content).encode(), _AFTER_SUM, content, b"}"]).decode()


def read_json(path: Path) -> Any:
    """Return the value in a file that `json_with_checksum` gave, or None if it is missing or damaged."""
    with suppress(FileNotFoundError, NotADirectoryError):
        checksum, _, content = path.read_bytes().removeprefix(_BEFORE_SUM)[:-1].partition(_AFTER_SUM)
        if xxh3_64_hexdigest(content).encode() == checksum:
            return json.loads(content)
    return None
