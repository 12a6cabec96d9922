"""What the embedder and the extractor share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.data.tokens import Tokens
from dstrain.distributed.devices import to_device
from dstrain.methods.bilevel.corpus import Prefixed
from dstrain.models.attention.packing import Packing
from dstrain.models.autoregressive import AutoregressiveNetwork, Perturbation


class Instruction(nn.Module, ABC):
    """The outer parameters, φ. They reach the model only through a small tensor, the examples' dials."""

    @abstractmethod
    def forward(self, examples: Sequence[Prefixed]) -> Tensor:
        """Each example's dials: its prefix, or its logits over the candidates."""

    @abstractmethod
    def fill(
        self, network: AutoregressiveNetwork, examples: Sequence[Prefixed], outputs: Tensor
    ) -> tuple[Sequence[Tokens], Perturbation | None]:
        """The examples to run, and the change to their embeddings that puts the instruction in."""

    def choices(self, examples: Sequence[Prefixed]) -> dict[str, Any]:
        """Metrics that say what these examples are given."""
        return {}

    def description(self) -> dict[str, Any]:
        """What the export says of the instruction, besides its tensors."""
        return {}


class InstanceReader(nn.EmbeddingBag):
    """h: the mean of an instance's tokens, in a table of its own."""

    def read(self, instances: Sequence[Sequence[int]]) -> Tensor:
        ids = np.concatenate(instances, dtype=np.int64)
        starts = np.cumsum([0, *map(len, instances[:-1])])
        return self(to_device(ids, self.weight.device), to_device(starts, self.weight.device))


def at_prefixes(
    network: AutoregressiveNetwork,
    examples: Sequence[Prefixed],
    operation: Callable[[Tensor, int, Tensor, Tensor], Tensor],
    values: Tensor,
) -> Perturbation:
    """Apply `torch.index_copy` or `torch.index_add`, with a row of `values` for each place in a prefix."""
    prompt_side = int(network.architecture.family == "seq2seq")

    def perturb(embeddings: Tensor, packing: Packing, side: int) -> Tensor:
        if side != prompt_side:
            return embeddings
        starts = zip(packing.bounds, examples, strict=False)
        places = np.concatenate([start + np.array(example.prefix) for start, example in starts])
        return operation(embeddings, 0, to_device(places, embeddings.device), values.to(embeddings.dtype))

    return perturb


def task_numbers(examples: Sequence[Prefixed], device: torch.device) -> Tensor:
    return to_device(np.array([example.task for example in examples]), device)
