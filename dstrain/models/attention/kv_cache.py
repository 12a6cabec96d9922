"""A KV cache for diffusion decoding, in which a pass may run any stretch of a sequence again."""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.distributed.devices import to_device
from dstrain.models.attention.packed import Attention, attend_under_mask
from dstrain.models.attention.packing import Packing


class KvCache:
    """Every layer's keys and values for a batch of sequences, by position, as their last pass left them.

    Args:
        capacity: The most positions in a sequence.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: dict[nn.Module, Tensor] = {}
        """For each attention module: [(keys, values), sequences, heads, positions, head width]."""

    def keep(self, sequences: Tensor) -> None:
        """Drop all sequences but those at these indices."""
        for layer, stored in self._layers.items():
            self._layers[layer] = stored.index_select(1, sequences)

    def attention(self, packing: Packing, positions: np.ndarray, ends: np.ndarray) -> Attention:
        """Return the attention of one pass, which stores its keys and values and then attends to the cache.

        Args:
            packing: A span for each sequence, in order.
            positions: Each token's position in its sequence.
            ends: Each token sees the positions before this one.
        """
        count, reach = len(packing.lengths), int(ends.max())
        rows = packing.in_rows(np.arange(count) * packing.longest, packing.longest)
        span, position, end = to_device(np.stack([packing.span, positions, ends]), packing.device)

        @cache
        def allowed(window: int | None, group: int) -> Tensor:
            key = torch.arange(reach, device=packing.device)
            seen = key < rows.scatter(end).clamp(min=1)[..., None]  # padding must see something too
            if window:
                seen &= (key - rows.scatter(position)[..., None]).abs() < window
            return seen.repeat(1, group, 1)[:, None]

        def attend(
            layer: nn.Module,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            packing: Packing,
            *,
            window: int | None,
            scale: float | None,
            softcap: float | None,
            sinks: Tensor | None = None,
            **_: object,
        ) -> Tensor:
            (heads, width), group = key.shape[1:], query.shape[1] // key.shape[1]
            if layer not in self._layers:
                self._layers[layer] = key.new_zeros(2, count, heads, self._capacity, width)
            keys, values = self._layers[layer][..., :reach, :]
            keys[span, :, position], values[span, :, position] = key, value
            # Heads that share keys become further queries, so that the cache is never copied.
            queries = rows.scatter(query).transpose(1, 2).reshape(count, heads, -1, width)
            if sinks is not None:
                sinks = sinks.view(heads, group).repeat_interleave(packing.longest, dim=1)
            mask = allowed(window, group)
            output = attend_under_mask(queries, keys, values, mask, scale, 0.0, softcap, sinks)
            return rows.gather(output.reshape(count, heads * group, -1, width).transpose(1, 2))

        return attend
