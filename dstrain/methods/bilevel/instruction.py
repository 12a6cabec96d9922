"""The interface of a learned instruction, and the parts that the embedder and the extractor share."""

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
    """The module that holds the outer parameters φ, and produces each example's learned instruction.

    φ affects the model only through the small tensor that `forward` returns. So the second-order passes
    differentiate with respect to that tensor, and one ordinary backward pass carries the result on to φ.
    """

    @abstractmethod
    def forward(self, examples: Sequence[Prefixed]) -> Tensor:
        """Return a row for each example: its prefix's vectors, or its logits over the candidates."""

    @abstractmethod
    def fill(
        self, network: AutoregressiveNetwork, examples: Sequence[Prefixed], outputs: Tensor
    ) -> tuple[Sequence[Tokens], Perturbation | None]:
        """Put the instruction into the examples, given the `outputs` of `forward` for them.

        Returns the tokens to run, and the change (if any) to make to their embeddings.
        """

    def choices(self, examples: Sequence[Prefixed]) -> dict[str, Any]:
        """Return metrics to log about the instructions that these examples get."""
        return {}

    def description(self) -> dict[str, Any]:
        """Return what the export's JSON file records about the instruction, besides its tensors."""
        return {}


class InstanceReader(nn.EmbeddingBag):
    """Encodes an instance as h, the mean of its tokens' embeddings, from a table that is not the model's."""

    def read(self, instances: Sequence[Sequence[int]]) -> Tensor:
        """Return h for each sequence of ids: [instances, latent width]."""
        ids = np.concatenate(instances, dtype=np.int64)
        starts = np.cumsum([0, *map(len, instances[:-1])])
        return self(to_device(ids, self.weight.device), to_device(starts, self.weight.device))


def at_prefixes(
    network: AutoregressiveNetwork,
    examples: Sequence[Prefixed],
    operation: Callable[[Tensor, int, Tensor, Tensor], Tensor],
    values: Tensor,
) -> Perturbation:
    """Return a perturbation that writes or adds `values` to the embeddings at the examples' prefixes.

    Args:
        network: Its family says where the prefixes are: in a seq2seq model, on the encoder's side.
        examples: The batch's examples, in the order in which they are packed.
        operation: `torch.index_copy` to replace the embeddings, or `torch.index_add` to add to them.
        values: [prefix positions of all the examples, width].
    """
    prompt_side = int(network.architecture.family == "seq2seq")

    def perturb(embeddings: Tensor, packing: Packing, side: int) -> Tensor:
        if side != prompt_side:
            return embeddings
        starts = zip(packing.bounds, examples, strict=False)
        places = np.concatenate([start + np.array(example.prefix) for start, example in starts])
        return operation(embeddings, 0, to_device(places, embeddings.device), values.to(embeddings.dtype))

    return perturb


def task_numbers(examples: Sequence[Prefixed], device: torch.device) -> Tensor:
    """Return each example's task index, as a tensor on `device`."""
    return to_device(np.array([example.task for example in examples]), device)
