"""Add LoRA adapters up into one."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from dstrain.errors import UserError
from dstrain.models.adapters.lora import Lora
from dstrain.models.adapters.tables import changed_wholes
from dstrain.models.adapters.token_rows import Rows, read_row
from dstrain.storage.tensors import Shape, TensorSource, read_whole


def lora_sum(adapters: Sequence[Lora], weights: Sequence[float], base: TensorSource) -> Lora:
    """Return a LoRA adapter whose update is the weighted sum of the adapters'. Their ranks add up.

    `base` has the weights of the base model's network, from which the update of a token's row is measured.
    """
    if changed := [name for adapter in adapters for name in changed_wholes(adapter, base)]:
        raise UserError(
            f"An adapter holds its own {changed[0]}, which a sum of adapters cannot keep. "
            "Merge each into its base model with peft, and then merge those."
        )
    factors = _SideBySide(adapters, weights)
    return Lora(factors, factors.rank, 1.0, _summed_rows(adapters, weights, base))


def _summed_rows(adapters: Sequence[Lora], weights: Sequence[float], base: TensorSource) -> Rows:
    sums: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for adapter, weight in zip(adapters, weights, strict=True):
        for table, rows in adapter.rows.items():
            for token, row in rows.items():
                start = read_row(base, table, token)
                sums[table][token] = sums[table].get(token, start) + weight * (row - start)
    return {table: dict(sorted(rows.items())) for table, rows in sums.items()}


class _SideBySide:
    """A `TensorSource` of several LoRA adapters' factors, concatenated along the rank.

    [B1 B2] @ [A1; A2] is B1 A1 + B2 A2, where averaged factors would add the cross terms B1 A2 and B2 A1.
    """

    def __init__(self, adapters: Sequence[Lora], weights: Sequence[float]) -> None:
        self._terms = list(zip(adapters, weights, strict=True))
        self.rank = sum(adapter.rank for adapter in adapters)
        self.shapes: dict[str, Shape] = {
            name: (*experts, self.rank, columns) if _is_down(name) else (*experts, rows, self.rank)
            for adapter in adapters
            for name, (*experts, rows, columns) in adapter.factors.shapes.items()
        }

    def read(self, name: str, start: int, stop: int) -> Tensor:
        whole = torch.zeros(self.shapes[name])
        places = whole.split([adapter.rank for adapter, _ in self._terms], dim=-2 if _is_down(name) else -1)
        for place, (adapter, weight) in zip(places, self._terms, strict=True):
            if name in adapter.factors.shapes:  # they need not adapt the same layers
                scale = 1 if _is_down(name) else weight * adapter.scale
                place.add_(read_whole(adapter.factors, name), alpha=scale)
        return whole.view(-1)[start:stop]


def _is_down(factor: str) -> bool:
    return factor.endswith(".lora_A.weight")
