"""Stretch a masked LM's learned positions over a longer sequence, by linear interpolation."""

from typing import Any

import torch
from torch import Tensor

from dstrain.errors import UserError
from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.model_types import has_position_table
from dstrain.storage.tensors import TensorSource, read_whole


def stretch_config(architecture: Architecture, positions: int) -> None:
    """Give the model's config room for so many tokens, as `model.max_positions` asks."""
    name, own = architecture.name, architecture.max_length or 0
    if not has_position_table(architecture.config):
        raise UserError(
            f"model.max_positions is for a masked LM's learned positions, and {name} has none. Remove it."
        )
    if positions < own:
        raise UserError(
            f"model.max_positions is {positions}, but {name} has {own} already. Set data.max_length."
        )
    architecture.enlarge("max_position_embeddings", positions + architecture.first_position)


def stretch_model(model: Any, weights: TensorSource, architecture: Architecture) -> TensorSource:
    """Give a model on the meta device the positions of `architecture`, and return its `weights` with them."""
    rows, embeddings = architecture.config.max_position_embeddings, model.base_model.embeddings
    table = embeddings.position_embeddings.weight
    table.data = table.new_empty(rows, table.shape[1])
    model.config.max_position_embeddings = rows
    embeddings.position_ids = torch.arange(rows)[None]
    if hasattr(embeddings, "token_type_ids"):
        embeddings.token_type_ids = torch.zeros_like(embeddings.position_ids)
    name = next(f"model.{name}" for name, weight in model.named_parameters() if weight is table)
    return _StretchedWeights(weights, name, rows, architecture.first_position)


class _StretchedWeights:
    """A `TensorSource` that is `source` with a position table of `rows`, interpolated from `first` on."""

    def __init__(self, source: TensorSource, table: str, rows: int, first: int) -> None:
        self._source, self._table, self._first = source, table, first
        self.shapes = {**source.shapes, table: (rows, source.shapes[table][1])}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name != self._table:
            return self._source.read(name, start, stop)
        stored, size = read_whole(self._source, name).float(), self.shapes[name][0] - self._first
        stretched = torch.nn.functional.interpolate(
            stored[self._first :].T[None], size, mode="linear", align_corners=True
        )
        return torch.cat([stored[: self._first], stretched[0].T]).flatten()[start:stop]
