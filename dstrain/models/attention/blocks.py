"""The attention of block diffusion (Arriola et al., 2025), over a clean and a noisy copy of each example.

A clean token sees the clean tokens of its own block and of earlier ones. A noisy token sees the noisy tokens
of its own block, and the clean tokens of earlier ones. So each token sees at most two runs of keys.
"""

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.distributed.devices import to_device
from dstrain.kernels import range_attention
from dstrain.kernels.range_attention import KeyRanges
from dstrain.kernels.self_check import usable
from dstrain.models.attention.packed import attend_in_masked_rows
from dstrain.models.attention.packing import Packing


class BlockAttention:
    """An `Attention` for one packed sequence, by a sparse kernel on a GPU and under a dense mask elsewhere.

    Args:
        packing: Each span is the start of an example's clean copy, and then any of its noisy blocks.
        positions: Each token's position in its example, which is the same in both copies.
        clean_lengths: The number of clean tokens in each span.
        block_size: The number of positions in a block.

    Example:
        >>> attention = BlockAttention(Packing([4], torch.device("cpu")), np.arange(4), np.array([2]), 2)
        >>> attention.key_ranges(window=None)[3].tolist()  # the clean first block, and its own noisy one
        [[0, 2], [2, 4]]
    """

    def __init__(
        self, packing: Packing, positions: np.ndarray, clean_lengths: np.ndarray, block_size: int
    ) -> None:
        self._packing, self._positions, self._block_size = packing, positions, block_size
        self._clean_lengths = clean_lengths
        self._ranges: dict[int | None, KeyRanges] = {}
        self._masks: dict[int | None, Tensor] = {}

    def key_ranges(self, window: int | None) -> np.ndarray:
        """Return the clean and the noisy keys that each token sees, as [tokens, 2, (start, end)]."""
        packing, position = self._packing, self._positions
        clean_length = self._clean_lengths[packing.span]
        is_noisy = packing.position >= clean_length
        length = position[packing.bounds[1:] - 1][packing.span] + 1
        start = position // self._block_size * self._block_size
        end = np.minimum(start + self._block_size, length)
        clean = np.stack([0 * start, np.where(is_noisy, start, end)], axis=1)
        noisy = np.stack([start, np.where(is_noisy, end, start)], axis=1)
        ranges = np.stack([clean, noisy], axis=1)
        if window:
            ranges = ranges.clip(position[:, None, None] - window + 1, position[:, None, None] + window)
        # So far these are positions. Each copy's position 0 stands somewhere else in the packed sequence.
        origins = np.stack([packing.bounds[packing.span], np.arange(len(position)) - position], axis=1)
        return ranges + origins[..., None]

    def __call__(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        packing: Packing,
        *,
        causal: bool,
        window: int | None,
        scale: float | None,
        softcap: float | None,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        is_plain = not (softcap or dropout) and sinks is None and range_attention.fits(query)
        if is_plain and usable("sparse attention", range_attention.self_check, query.device):
            if window not in self._ranges:
                self._ranges[window] = KeyRanges(torch.from_numpy(self.key_ranges(window)), query.device)
            return range_attention.range_attention(query, key, value, self._ranges[window], scale)
        if window not in self._masks:
            self._masks[window] = self._dense_mask(window)
        allowed = self._masks[window]
        return attend_in_masked_rows(query, key, value, packing.rows, allowed, scale, dropout, softcap, sinks)

    def _dense_mask(self, window: int | None) -> Tensor:
        rows, device = self._packing.rows, self._packing.device
        ranges = rows.scatter(to_device(self.key_ranges(window), device))[:, :, None]
        key = rows.scatter(torch.arange(1, len(self._positions) + 1, device=device))[:, None, :, None] - 1
        allowed = ((ranges[..., 0] <= key) & (key < ranges[..., 1])).any(-1)
        # Padding attends to itself, so that its softmax stays finite.
        return (allowed | torch.eye(allowed.shape[1], dtype=torch.bool, device=device))[:, None]
