"""The instruction embedder: the learned instruction is a soft prompt, a prefix of continuous vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dstrain.data.tokens import Tokens
from dstrain.methods.bilevel.corpus import Prefixed
from dstrain.methods.bilevel.instruction import InstanceReader, Instruction, at_prefixes, task_numbers
from dstrain.models.autoregressive import AutoregressiveNetwork, Perturbation


class Embedder(Instruction):
    """An instruction whose outputs, [examples, prefix length, width], replace the prefix's embeddings."""

    def fill(
        self, network: AutoregressiveNetwork, examples: Sequence[Prefixed], outputs: Tensor
    ) -> tuple[Sequence[Tokens], Perturbation]:
        return examples, at_prefixes(network, examples, torch.index_copy, outputs.flatten(0, 1))


class DirectEmbedder(Embedder):
    """The `dp` (direct) embedder: each task's prefix is a parameter, of `length` vectors of `width`."""

    def __init__(self, tasks: int, length: int, width: int) -> None:
        super().__init__()
        self.prefixes = nn.Parameter(torch.randn(tasks, length, width))

    def forward(self, examples: Sequence[Prefixed]) -> Tensor:
        return self.prefixes.index_select(0, task_numbers(examples, self.prefixes.device))


class InstanceEmbedder(Embedder):
    """The `ic` embedder: the prefix is a linear function of the instance's mean token embedding."""

    def __init__(self, vocabulary: int, latent_width: int, length: int, width: int) -> None:
        super().__init__()
        self.reader = InstanceReader(vocabulary, latent_width)
        self.converter = nn.Linear(latent_width, length * width, bias=False)
        self._shape = length, width

    def forward(self, examples: Sequence[Prefixed]) -> Tensor:
        latent = self.reader.read([example.instance for example in examples])
        return self.converter(latent).unflatten(1, self._shape)
