"""Sequence packing: examples concatenated without padding, and the indices that attention needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dstrain.data.bin_packing import fill_rows
from dstrain.distributed.devices import to_device
from dstrain.models.attention.patterns import AttentionPattern


class Packing:
    """The boundaries of the examples, or spans, in one packed sequence.

    Every layer but attention sees the sequence as a whole, without padding. All indices are computed on the
    host from the lengths, so nothing here synchronises with the device.

    Args:
        lengths: Each example's number of tokens, in order.
        device: Where to put the index tensors that attention needs.

    Example:
        >>> import torch
        >>> from dstrain.models.attention.packing import Packing
        >>> packing = Packing([2, 3], torch.device("cpu"))
        >>> packing.span.tolist(), packing.position.tolist()
        ([0, 0, 1, 1, 1], [0, 1, 0, 1, 2])
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.device = device
        self.lengths = np.asarray(lengths, dtype=np.int64)
        self.longest = int(self.lengths.max())
        self.bounds = np.concatenate([[0], self.lengths.cumsum()])
        """The offset at which each span starts, followed by the total length."""
        self.span = np.arange(len(self.lengths)).repeat(self.lengths)
        """For each token, the index of its span."""
        self.position = np.arange(self.bounds[-1]) - self.bounds[self.span]
        """For each token, its index in its span."""

    @cached_property
    def device_bounds(self) -> Tensor:
        """`bounds` as int32 on the device: the `cu_seqlens` of variable-length attention."""
        return to_device(self.bounds.astype(np.int32), self.device)

    @cached_property
    def rows(self) -> "Rows":
        """The spans packed into rows about as wide as the longest, since a dense mask's cost is quadratic."""
        return self.in_rows(self.row_starts, self.row_width)

    @property
    def row_width(self) -> int:
        """The longest span's length, rounded up to a multiple of 8."""
        return -(-self.longest // 8) * 8  # fused attention kernels want aligned masks

    @cached_property
    def row_starts(self) -> np.ndarray:
        """Each span's start in `rows`, as `row * row_width + column`."""
        return np.array(fill_rows(self.lengths.tolist(), self.row_width))

    def rows_beside(self, keys: "Packing", alignment: int = 1) -> "Rows":
        """Put each span in the row that the same example has in `keys.rows`, for cross-attention."""
        row_of_span = keys.row_starts // keys.row_width
        filled, columns = np.zeros(row_of_span.max() + 1, dtype=np.int64), np.empty_like(row_of_span)
        for span, row in enumerate(row_of_span):
            columns[span] = filled[row]
            filled[row] += self.lengths[span]
        width = -(-int(filled.max()) // alignment) * alignment
        return self.in_rows(row_of_span * width + columns, width)

    def in_rows(self, starts: np.ndarray, width: int) -> "Rows":
        """Place the spans in padded rows of `width`. `starts` has each span's `row * width + column`."""
        slots = starts[self.span] + self.position
        spans = np.full((slots.max() // width + 1, width), -1)
        spans.flat[slots] = self.span
        return Rows(to_device(slots, self.device), to_device(spans, self.device), {})


@dataclass(frozen=True)
class Rows:
    """A packed sequence rearranged into padded rows, for attention with a dense mask."""

    slots: Tensor
    """For each token, its index in the flattened rows."""
    spans: Tensor
    """The index of the span at each position, or -1 for padding, as [rows, width]."""
    _masks: dict[AttentionPattern, Tensor]

    def scatter(self, states: Tensor) -> Tensor:
        """Rearrange packed [tokens, ...] into [rows, width, ...], with zeros as padding."""
        padded = states.new_zeros(self.spans.numel(), *states.shape[1:])
        return padded.index_copy_(0, self.slots, states).unflatten(0, self.spans.shape)

    def gather(self, states: Tensor) -> Tensor:
        """Rearrange [rows, width, ...] back into packed [tokens, ...]."""
        return states.flatten(0, 1).index_select(0, self.slots)

    def allowed(self, pattern: AttentionPattern) -> Tensor:
        """Return the boolean attention mask, as [rows, 1, queries, keys], true where a query sees a key.

        Padding attends to padding, so that its softmax stays finite.
        """
        if pattern not in self._masks:
            spans, column = self.spans[:, None], torch.arange(self.spans.shape[1], device=self.spans.device)
            position = column - (column * (spans != spans.roll(1, 2))).cummax(2).values
            same_example = spans[..., None] == spans[:, None]
            self._masks[pattern] = same_example & pattern.allows(position[..., None], position[:, None])
        return self._masks[pattern]

    def mask(self, causal: bool, window: int | None) -> Tensor:
        """Return `allowed(AttentionPattern(causal, window))`."""
        return self.allowed(AttentionPattern(causal, window))
