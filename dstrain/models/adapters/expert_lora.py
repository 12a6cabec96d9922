"""LoRA on weights that are in no linear layer: a router's, and stacks with a matrix for each expert."""

import math
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dstrain.models.adapters.substitution import Change, substitute
from dstrain.models.adapters.targets import is_transposed, weight_of

ADAPTER_NAME = "default"
"""What peft calls a model's only adapter."""


class Factors(nn.Module):
    """A weight's two factors, under the names that peft's layers give theirs. Each expert has its own."""

    def __init__(self, shapes: tuple[tuple[int, ...], tuple[int, ...]]) -> None:
        super().__init__()
        self.lora_A, self.lora_B = (nn.ModuleDict({ADAPTER_NAME: _Factor(shape)}) for shape in shapes)

    def reset_parameters(self) -> None:
        down, up = (side[ADAPTER_NAME].get_parameter("weight") for side in (self.lora_A, self.lora_B))
        bound = 1 / math.sqrt(down.shape[-1])  # as for a linear layer
        nn.init.uniform_(down, -bound, bound)
        nn.init.zeros_(up)

    def forward(self) -> tuple[Tensor, Tensor]:
        return self.lora_A[ADAPTER_NAME](), self.lora_B[ADAPTER_NAME]()


class _Factor(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))

    def forward(self) -> Tensor:
        return self.weight


def factor_shapes(model: Any, layer: str, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shapes of A, [rank, inputs], and B, [outputs, rank]. In a stack, the experts come first."""
    *experts, outputs, inputs = model.get_parameter(weight_of(layer)).shape
    if is_transposed(model, layer):
        outputs, inputs = inputs, outputs
    return (*experts, rank, inputs), (*experts, outputs, rank)


def adapt_weights(model: Any, layers: Collection[str], rank: int, scale: float) -> None:
    """Give each of the `layers` its factors, and have its module run with their product added."""
    changes: dict[str, dict[str, Change]] = defaultdict(dict)
    for layer in layers:
        factors = Factors(factor_shapes(model, layer, rank))
        model.set_submodule(layer, factors)
        owner, _, name = weight_of(layer).rpartition(".")
        changes[owner][name] = partial(plus_product, scale, is_transposed(model, layer)), factors
    for owner, own in changes.items():
        substitute(model.get_submodule(owner), own, recompute="weight" not in own)  # a router's is small


def plus_product(scale: float, transposed: bool, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """Return `weight + scale * up @ down`, for one matrix or a stack. `transposed` is the weight's layout."""
    left, right = (down.mT, up.mT) if transposed else (up, down)
    return (torch.baddbmm if weight.dim() == 3 else torch.addmm)(weight, left, right, alpha=scale)
