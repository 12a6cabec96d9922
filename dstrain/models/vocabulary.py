"""Change the vocabulary's size: trim it for training, restore it for an export, or grow it.

A table here is any weight with a row for each token: the input embedding, and the LM head's weight and bias.
"""

import math
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.storage.tensors import TensorSource, read_by_rows

_BLOCK_ROWS = 4096


class Vocabulary(nn.Module):
    """Records which token ids were trained, and maps ids to rows of the tables, which may be trimmed.

    Example:
        >>> vocabulary = Vocabulary()
        >>> vocabulary.trim(np.array([0, 3, 7]), size=10, unknown=3)
        >>> vocabulary.rows(torch.tensor([7, 0, 5])).tolist()
        [2, 0, 1]
    """

    kept: Tensor
    """The trained ids in rising order. Empty if all were trained."""
    _rows: Tensor
    check: Callable[[Tensor], None] | None = None
    """If set, `rows` first calls this, to refuse ids that have no row."""

    def __init__(self) -> None:
        super().__init__()
        for name in ("kept", "_rows"):
            self.register_buffer(name, torch.empty(0, dtype=torch.int64), persistent=False)

    @property
    def trimmed(self) -> bool:
        """Whether the tables hold only the rows of `kept`. An export has the others again, untrained."""
        return len(self._rows) > 0

    def trim(self, kept: np.ndarray, size: int, unknown: int) -> None:
        """Give rows only to the sorted ids in `kept`, of `size` in all. Others map to `unknown`'s row."""
        self.kept = torch.as_tensor(kept, dtype=torch.int64)
        self._rows = torch.full((size,), int(kept.searchsorted(unknown)))
        self._rows[self.kept] = torch.arange(len(kept))

    def rows(self, ids: Tensor) -> Tensor:
        """Map the tokenizer's ids to rows of the tables."""
        if self.check:
            self.check(ids)
        return self._rows[ids] if self.trimmed else ids


class TrimmedWeights:
    """A `TensorSource` that is `source` with only the `kept` rows of the named tables."""

    def __init__(self, source: TensorSource, tables: Collection[str], kept: np.ndarray) -> None:
        self._source, self._tables, self._kept = source, tables, kept
        self.shapes = {**source.shapes, **{name: (len(kept), *source.shapes[name][1:]) for name in tables}}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name not in self._tables:
            return self._source.read(name, start, stop)
        return read_by_rows(self.shapes[name], start, stop, partial(self._kept_rows, name))

    def _kept_rows(self, name: str, first: int, end: int) -> Tensor:
        wanted = self._kept[first:end].astype(np.int64)
        width = int(np.prod(self.shapes[name][1:]))
        pieces = [torch.empty(0, width)]
        for block in np.unique(wanted // _BLOCK_ROWS):  # one read for each, gaps included
            rows = wanted[wanted // _BLOCK_ROWS == block]
            stored = self._source.read(name, int(rows[0]) * width, int(rows[-1] + 1) * width)
            pieces.append(stored.view(-1, width)[torch.from_numpy(rows - rows[0])])
        return torch.cat(pieces)


class RestoredWeights:
    """A `TensorSource` that undoes trimming: `trained`, with the rows that its tables lack from `base`."""

    def __init__(
        self, trained: TensorSource, base: TensorSource, tables: Collection[str], kept: np.ndarray
    ) -> None:
        self._trained, self._base, self._kept = trained, base, kept
        self._tables = [name for name in tables if name in trained.shapes]
        self.shapes = {**trained.shapes, **{name: base.shapes[name] for name in self._tables}}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name not in self._tables:
            return self._trained.read(name, start, stop)
        return read_by_rows(self.shapes[name], start, stop, partial(self._all_rows, name))

    def _all_rows(self, name: str, first: int, end: int) -> Tensor:
        width = int(np.prod(self.shapes[name][1:]))
        table = self._base.read(name, first * width, end * width).to(torch.float32, copy=True).view(-1, width)
        low, high = self._kept.searchsorted([first, end]).tolist()
        rows = torch.from_numpy(self._kept[low:high].astype(np.int64) - first)
        table[rows] = self._trained.read(name, low * width, high * width).view(-1, width).float()
        return table


class GrownWeights:
    """A `TensorSource` that is `source` with the named tables grown to `size` rows.

    Each new row is the mean of the old ones. A table of one row, as BART's bias is, gets columns instead.
    A table that is larger already loses its last rows.
    """

    def __init__(self, source: TensorSource, tables: Collection[str], size: int) -> None:
        self._source = source
        self._size, self.shapes = size, dict(source.shapes)
        for name in tables:
            rows, *rest = source.shapes[name]
            self.shapes[name] = (1, size) if rows == 1 else (size, *rest)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if stop <= math.prod(self._source.shapes[name]):
            return self._source.read(name, start, stop)
        width = math.prod(self.shapes[name]) // self._size
        return read_by_rows((self._size, width), start, stop, partial(self._rows, name, width))

    def _rows(self, name: str, width: int, first: int, end: int) -> Tensor:
        old = math.prod(self._source.shapes[name]) // width

        def stored(low: int, high: int) -> Tensor:
            return (
                self._source.read(name, min(low, old) * width, min(high, old) * width).float().view(-1, width)
            )

        mean = sum(stored(low, low + _BLOCK_ROWS).sum(0) for low in range(0, old, _BLOCK_ROWS)) / old
        return torch.cat([stored(first, end), mean + torch.zeros(end - max(first, old), width)])
