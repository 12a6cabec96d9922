"""Count the floating-point operations that a step needs: none for padding, none for recomputing."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from dstrain.data.batches import MicroBatch
from dstrain.data.tokens import Tokens
from dstrain.engine.internals import whole_shape
from dstrain.methods.base import Method
from dstrain.models.network import Network, VocabularyHead


class FlopCounter:
    """Watches a network's matrices. A row through one costs 2 a weight, and as much for each gradient."""

    def __init__(self, method: Method, network: Network) -> None:
        self._method, self._network = method, network
        self._head = network.model.get_output_embeddings()
        self._in_layers = self._in_head = 0.0
        self.head_rows = 0
        """The positions that have reached the vocabulary head since the last `collect`."""
        self._hooks = []
        for module in network.modules():
            if isinstance(module, nn.Linear | Conv1D | VocabularyHead):
                weight: Any = module.weight
                size = whole_shape(weight).numel()
                count = partial(self._count, size, weight.requires_grad)
                self._hooks.append(module.register_forward_pre_hook(count))

    def stop_watching(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def collect(self, batches: Sequence[MicroBatch]) -> float:
        """The operations, forward and backward, of the passes since the last call, which took `batches`."""
        method = self._method
        real = [example for batch in batches if not batch.filler for example in batch.examples]
        useful = sum(map(len, real)) / sum(self.positions(batch.examples) for batch in batches)
        if self._network.packs:
            in_head = useful * self._in_head
        else:
            scored = sum(int((method.token_weights(example) > 0).sum()) for example in real)
            in_head = self._in_head * scored / max(self.head_rows, 1)
        operations = useful * self._in_layers + in_head + self._in_attention(real)
        self._in_layers = self._in_head = self.head_rows = 0
        return operations

    def positions(self, examples: Sequence[Tokens]) -> int:
        """The positions that the layers run on for a micro-batch's examples, padding included."""
        if self._network.packs:
            return sum(map(len, examples))
        if self._method.architecture.family == "causal":
            return len(examples) * max(map(len, examples))
        targets = [int(example.answer.sum()) for example in examples]
        sources = [len(example) - target for example, target in zip(examples, targets, strict=True)]
        return len(examples) * (max(sources) + max(targets))

    def _count(self, size: int, trained: bool, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if torch._C._current_graph_task_id() != -1:  # a checkpointed layer, run again in the backward pass
            return
        rows = math.prod(inputs[0].shape[:-1])
        gradients = torch.is_grad_enabled() * (inputs[0].requires_grad + trained)
        operations = 2 * rows * size * (1 + gradients)
        if module is self._head:
            self.head_rows += rows
        if isinstance(module, VocabularyHead):
            self._in_head += operations
        else:
            self._in_layers += operations

    def _in_attention(self, examples: Sequence[Tokens]) -> float:
        """Two products for each query and key that it sees, and two more for each in the backward pass."""
        config = self._method.architecture.config
        head_width = getattr(config, "head_dim", None)
        width = config.num_attention_heads * head_width if head_width else config.hidden_size
        return 12 * width * config.num_hidden_layers * sum(map(self._method.attended_pairs, examples))
