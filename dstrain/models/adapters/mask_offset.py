"""Let the mask token's embedding learn beside an adapter, which freezes the table that holds it.

A causal model has never read that token, so its row is of no use until it is trained.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dstrain.storage.tensors import TensorSource, read_whole

MASK_OFFSET = "mask_offset"
"""The module's name among a network's heads."""
MASK_OFFSET_WEIGHT = f"heads.{MASK_OFFSET}.weight"


class MaskOffset(nn.Module):
    """A trained vector that is added to the mask token's row on the input side. It starts at zero."""

    def __init__(self, mask_id: int, width: int) -> None:
        super().__init__()
        self.mask_id = mask_id
        self.weight = nn.Parameter(torch.empty(width))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, ids: Tensor) -> Tensor:
        return (ids == self.mask_id)[:, None] * self.weight


class FoldedMaskOffset:
    """A `TensorSource` of a network's `weights`, with their mask offset added to the input embedding.

    A head that was tied to that table was trained without the offset, so it becomes a weight of its own.
    """

    def __init__(self, weights: TensorSource, model: Any, mask_id: int) -> None:
        names = {module: f"model.{name}.weight" for name, module in model.named_modules()}
        self._table, head = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
        self._weights, self._offset = weights, read_whole(weights, MASK_OFFSET_WEIGHT).float()
        self._row_start = mask_id * len(self._offset)
        self._sources = {head: self._table} | {name: name for name in weights.shapes}
        del self._sources[MASK_OFFSET_WEIGHT]
        self.shapes = {name: weights.shapes[source] for name, source in self._sources.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        values = self._weights.read(self._sources[name], start, stop)
        low, high = max(start, self._row_start), min(stop, self._row_start + len(self._offset))
        if name == self._table and low < high:
            values = values.to(torch.float32, copy=True)
            values[low - start : high - start] += self._offset[low - self._row_start : high - self._row_start]
        return values
