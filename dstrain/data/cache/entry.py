"""The on-disk format of a token cache entry, which holds one source's examples as tokens and as text."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from dstrain.data.cache.arrays import DAMAGE_MARK, Damaged, StoredArray, damaged, read_json
from dstrain.data.cache.example_text import decode_text
from dstrain.data.example import Example, TaskCard
from dstrain.data.tally import Tally
from dstrain.data.tokens import Tokens

INDEX = np.dtype(
    [
        ("start", "<i8"),
        ("text_start", "<i8"),
        ("digest", "<u8"),  # of its tokens and roles
        ("prompt_digest", "<u8"),  # of its row's prompt or document, so a row's turns or chunks share it
        ("length", "<i4"),
        ("text_length", "<i4"),
        ("prompt_tokens", "<i4"),
        ("response_tokens", "<i4"),
        ("is_text", "?"),
        ("is_cut", "?"),  # by a length limit
        ("weight", "<f4"),
        ("task", "<i4"),  # into Manifest.tasks
        ("card", "<i4"),  # into Manifest.cards
    ]
)
BYTE = np.dtype("u1")
ARRAYS: dict[str, np.dtype] = {"ids": np.dtype("<i4"), "roles": BYTE, "text": BYTE, "index": INDEX}
MANIFEST = "manifest.json"


class Manifest(BaseModel):
    """A cache entry's manifest.json: the sizes of its arrays, and a record of how the source was read."""

    sizes: dict[str, int] = dict.fromkeys(ARRAYS, 0)
    """The number of items in each array."""
    digest: str = ""
    """A hash of the index, and so of all the tokens."""
    parts: list[str] = []
    """The names of the files, or of the Hub split, that were read."""
    rows: int = 0
    """The number of rows that were read, including those that were then dropped."""
    tasks: list[str | None] = []
    task_sizes: list[int] = []
    """The number of examples of each task."""
    cards: list[TaskCard | None] = []
    layouts: list[str] = []
    """Descriptions of how columns were mapped to examples, such as `prompt -> response`."""
    languages: tuple[str, ...] = ()
    """The direction of its translation pairs, if it has any."""
    warnings: list[str] = []
    tally: Tally = Tally()


class Entry:
    """A cache entry, which stays on disk. Indexing it gives an example's `Tokens`.

    The constructor raises `Damaged` if `folder` does not hold a complete entry, and so does a read of
    anything that fails its checksum.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.absolute()
        self.manifest = Manifest.model_validate(read_manifest(folder))
        self._is_verified = False
        self.arrays = {
            name: StoredArray(folder / f"{name}.bin", dtype, self.manifest.sizes[name])
            for name, dtype in ARRAYS.items()
        }

    @cached_property
    def ids(self) -> np.ndarray:
        """All the token ids. Like `roles`, `text` and `index`, it is mapped from its file, unchecked."""
        return self._map("ids")

    @cached_property
    def roles(self) -> np.ndarray:
        return self._map("roles")

    @cached_property
    def text(self) -> np.ndarray:
        return self._map("text")

    @cached_property
    def index(self) -> np.ndarray:
        return self._map("index")

    def _map(self, name: str) -> np.ndarray:
        if not (size := self.manifest.sizes[name]):
            return np.empty(0, ARRAYS[name])
        return np.asarray(np.memmap(self.folder / f"{name}.bin", ARRAYS[name], "r", shape=size))

    def __len__(self) -> int:
        return self.manifest.sizes["index"]

    def __getitem__(self, number: int) -> Tokens:
        place = self.arrays["index"][number]
        span = slice(start := int(place["start"]), start + int(place["length"]))
        ids, roles = self.arrays["ids"][span], self.arrays["roles"][span]
        return Tokens(ids.copy(), roles.copy(), weight=float(place["weight"]))

    def example(self, number: int) -> Example:
        """Return an example as text, untruncated and without its `row`."""
        place = self.arrays["index"][number]
        text = self.arrays["text"][place["text_start"] : place["text_start"] + place["text_length"]]
        task, card = self.manifest.tasks[place["task"]], self.manifest.cards[place["card"]]
        return decode_text(text.tobytes(), task, card, bool(place["is_text"]))

    def used_ids(self, chosen: np.ndarray, examples_at_once: int = 1 << 14) -> np.ndarray:
        """Return the sorted, distinct token ids in the examples whose indices are `chosen`."""
        used = np.empty(0, dtype=np.int64)
        for near in _groups(np.unique(chosen), examples_at_once):
            rows = self.arrays["index"][near[0] : near[-1] + 1]
            is_chosen = np.zeros(len(rows), dtype=bool)
            is_chosen[near - near[0]] = True
            wanted = is_chosen.repeat(rows["length"])
            ids = self.arrays["ids"][rows["start"][0] : rows["start"][0] + len(wanted)][wanted]
            used = np.union1d(used, np.flatnonzero(np.bincount(ids)))
        return used

    @property
    def nbytes(self) -> int:
        """The size of all the arrays."""
        return sum(array.nbytes for array in self.arrays.values())

    def verify(self) -> None:
        """Read the whole entry, and raise `Damaged` if any of it fails its checksum."""
        for array in () if self._is_verified else self.arrays.values():
            array.verify()
        self._is_verified = True


def _groups(rising: np.ndarray, span: int) -> Iterator[np.ndarray]:
    """Split sorted numbers into groups that each lie within `span`."""
    return filter(len, np.split(rising, np.flatnonzero(np.diff(rising // span)) + 1))


def read_manifest(folder: Path) -> Any:
    """Return the JSON value in the manifest of a folder of the cache, or raise `Damaged`."""
    if (value := read_json(folder / MANIFEST)) is None:
        raise damaged(folder / MANIFEST, "is missing, or fails its checksum")
    return value


def is_published(folder: Path) -> bool:
    """Return whether a folder of the cache exists, and no process has found it damaged."""
    return folder.is_dir() and not (folder / DAMAGE_MARK).exists()


def open_entry(folder: Path, verify_bytes: float = 0) -> Entry | None:
    """Return the entry in `folder`, or None if it is missing or damaged.

    One of at most `verify_bytes` is read whole to find out. A larger one is checked as it is used.
    """
    try:
        entry = Entry(folder) if is_published(folder) else None
        if entry is not None and entry.nbytes <= verify_bytes:
            entry.verify()
    except Damaged:
        return None
    return entry
