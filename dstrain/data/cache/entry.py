"""The on-disk format of a token cache entry, which holds one source's examples as tokens and as text."""

import json
from pathlib import Path

import numpy as np
from pydantic import BaseModel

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
    parts: list[str] = []
    """The names of the files, or of the Hub split, that were read."""
    tasks: list[str | None] = []
    cards: list[TaskCard | None] = []
    layouts: list[str] = []
    """Descriptions of how columns were mapped to examples, such as `prompt -> response`."""
    warnings: list[str] = []
    tally: Tally = Tally()

    def as_json(self) -> str:
        # Unlike pydantic's own writer, json copes with file names that are not valid Unicode.
        return json.dumps(self.model_dump(), indent=2)


class Entry:
    """A memory-mapped cache entry. Indexing it gives an example's `Tokens`.

    The constructor raises OSError or ValueError if `folder` does not hold a complete entry.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.model_validate(json.loads((folder / MANIFEST).read_bytes()))
        self.ids, self.roles, self.text, self.index = map(self._map, ARRAYS)

    def _map(self, name: str) -> np.ndarray:
        if not (size := self.manifest.sizes[name]):
            return np.empty(0, ARRAYS[name])
        return np.asarray(np.memmap(self.folder / f"{name}.bin", ARRAYS[name], "r", shape=size))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Tokens:
        place = self.index[number]
        span = slice(place["start"], place["start"] + place["length"])
        return Tokens(self.ids[span].copy(), self.roles[span].copy(), weight=float(place["weight"]))

    def example(self, number: int) -> Example:
        """Return an example as text, untruncated and without its `row`."""
        place = self.index[number]
        text = self.text[place["text_start"] :][: place["text_length"]]
        task, card = self.manifest.tasks[place["task"]], self.manifest.cards[place["card"]]
        return decode_text(text.tobytes(), task, card, bool(place["is_text"]))

    def used_ids(self, chosen: np.ndarray, examples_at_once: int = 1 << 14) -> np.ndarray:
        """Return the sorted, distinct token ids in the examples whose indices are `chosen`."""
        is_chosen = np.zeros(len(self), dtype=bool)
        is_chosen[chosen] = True
        used = np.empty(0, dtype=np.int64)
        for first in range(0, len(self), examples_at_once):
            block = slice(first, first + examples_at_once)
            wanted = is_chosen[block].repeat(self.index["length"][block])
            ids = self.ids[self.index["start"][first] :][: len(wanted)][wanted]
            used = np.union1d(used, np.flatnonzero(np.bincount(ids)))
        return used
