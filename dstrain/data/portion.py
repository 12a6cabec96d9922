"""The examples that a corpus takes from one source."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dstrain.config.data import Source
from dstrain.data.cache.arrays import BLOCK, StoredArray
from dstrain.data.cache.entry import Entry

Selection = np.ndarray | StoredArray | range
"""Examples' numbers in a cache entry: in memory, on disk, or all of them."""


class _Chosen:
    """A field that stores any `Selection`, and gives it as an array."""

    def __get__(self, portion: "Portion | None", owner: type) -> np.ndarray:
        if portion is None:
            raise AttributeError("chosen")  # which tells `dataclass` that there is no default
        return portion.numbers(slice(None))

    def __set__(self, portion: "Portion", selection: Selection) -> None:
        is_all = isinstance(selection, range) and selection == range(len(selection))
        is_lazy = is_all or isinstance(selection, StoredArray)
        vars(portion)["chosen"] = selection if is_lazy else np.asarray(selection)


@dataclass(frozen=True)
class Portion:
    """The examples that a corpus takes from one source.

    `chosen` and `column` read all of them into memory. `blocks` does not.
    """

    source: Source
    """The source's path and reading settings."""
    entry: Entry
    """The token cache's entry, with all the tokenised examples of the source."""
    chosen: _Chosen = _Chosen()
    """The indices in `entry` of the examples that are taken, in order."""
    counts: dict[str, int]  # type: ignore[misc]
    """How many of the source's examples were skipped, added, dropped, cut or left out, by reason."""

    @property
    def selection(self) -> Selection:
        """`chosen` as it is stored."""
        return vars(self)["chosen"]

    def __len__(self) -> int:
        return len(self.selection)

    def numbers(self, places: slice | np.ndarray) -> np.ndarray:
        """Return `chosen[places]`, without reading the rest."""
        selection: Any = self.selection
        if not isinstance(selection, range):
            return np.asarray(selection[places])
        return np.arange(*places.indices(len(selection))) if isinstance(places, slice) else places

    def rows(self, places: slice | np.ndarray) -> np.ndarray:
        """Return the rows of `cache.entry.INDEX` for `chosen[places]`."""
        numbers = places if isinstance(self.selection, range) else self.numbers(places)
        return self.entry.arrays["index"][numbers]

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the rows of all the chosen examples, some at a time, each time with their places."""
        for start in range(0, len(self), BLOCK):
            yield (places := slice(start, start + BLOCK)), self.rows(places)

    def column(self, name: str) -> np.ndarray:
        """Return one field of `cache.entry.INDEX` for each chosen example."""
        column = np.empty(len(self), self.entry.arrays["index"].dtype[name])
        for places, rows in self.blocks():
            column[places] = rows[name]
        return column
