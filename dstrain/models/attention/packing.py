"""Examples laid end to end in one sequence, and the indices that keep them apart in attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dstrain.data.packing import fill_rows
from dstrain.distributed.devices import to_device
from dstrain.models.attention.patterns import AttentionPattern


class Packing:
    """Every layer but attention sees one padding-free sequence. Each span of it is an example.

    All is worked out on the host from the lengths, so nothing here reads from the device.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.device = device
        self.lengths = np.asarray(lengths, dtype=np.int64)
        self.longest = int(self.lengths.max())
        self.bounds = np.concatenate([[0], self.lengths.cumsum()])
        self.span = np.arange(len(self.lengths)).repeat(self.lengths)
        """For each token, the index of its span."""
        self.position = np.arange(self.bounds[-1]) - self.bounds[self.span]
        """For each token, its index in its span."""

    @cached_property
    def device_bounds(self) -> Tensor:
        return to_device(self.bounds.astype(np.int32), self.device)

    @cached_property
    def rows(self) -> "Rows":
        """The spans in rows only as wide as the longest, since a dense mask's cost is quadratic."""
        return self.in_rows(self.row_starts, self.row_width)

    @property
    def row_width(self) -> int:
        return -(-self.longest // 8) * 8  # fused attention kernels want aligned masks

    @cached_property
    def row_starts(self) -> np.ndarray:
        return np.array(fill_rows(self.lengths.tolist(), self.row_width))

    def rows_beside(self, keys: "Packing", alignment: int = 1) -> "Rows":
        """Each span in the row that its counterpart has in `keys.rows`, for attention between the two."""
        row_of_span = keys.row_starts // keys.row_width
        filled, columns = np.zeros(row_of_span.max() + 1, dtype=np.int64), np.empty_like(row_of_span)
        for span, row in enumerate(row_of_span):
            columns[span] = filled[row]
            filled[row] += self.lengths[span]
        width = -(-int(filled.max()) // alignment) * alignment
        return self.in_rows(row_of_span * width + columns, width)

    def in_rows(self, starts: np.ndarray, width: int) -> "Rows":
        """`starts` is each span's `row * width + column`."""
        slots = starts[self.span] + self.position
        spans = np.full((slots.max() // width + 1, width), -1)
        spans.flat[slots] = self.span
        return Rows(to_device(slots, self.device), to_device(spans, self.device), {})


@dataclass(frozen=True)
class Rows:
    slots: Tensor
    """For each token, its place in the flattened rows."""
    spans: Tensor
    """[rows, width]: the span in each place, or -1 for padding."""
    _masks: dict[AttentionPattern, Tensor]

    def scatter(self, states: Tensor) -> Tensor:
        """[tokens, ...] -> [rows, width, ...]"""
        padded = states.new_zeros(self.spans.numel(), *states.shape[1:])
        return padded.index_copy_(0, self.slots, states).unflatten(0, self.spans.shape)

    def gather(self, states: Tensor) -> Tensor:
        """[rows, width, ...] -> [tokens, ...]"""
        return states.flatten(0, 1).index_select(0, self.slots)

    def allowed(self, pattern: AttentionPattern) -> Tensor:
        """[rows, 1, queries, keys]: true where attention may look. Padding sees padding, to stay finite."""
        if pattern not in self._masks:
            spans, column = self.spans[:, None], torch.arange(self.spans.shape[1], device=self.spans.device)
            position = column - (column * (spans != spans.roll(1, 2))).cummax(2).values
            same_example = spans[..., None] == spans[:, None]
            self._masks[pattern] = same_example & pattern.allows(position[..., None], position[:, None])
        return self._masks[pattern]

    def mask(self, causal: bool, window: int | None) -> Tensor:
        """`allowed`, for the pattern with these fields."""
        return self.allowed(AttentionPattern(causal, window))
