"""Count the floating-point operations that a step needs: none for padding, none for recomputing."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dstrain.data.batches import MicroBatch
from dstrain.data.tokens import Tokens
from dstrain.engine.internals import whole_shape
from dstrain.methods.base import Method
from dstrain.models.hf.model_types import size_of
from dstrain.models.network import Network, VocabularyHead


class FlopCounter:
    """Counts the useful FLOPs of a network's passes, through forward hooks on its linear layers.

    An input row costs 2 FLOPs for each weight of a layer, and as much again for each of the two gradients (of
    the input and of the weight) that is needed. Attention is counted from the examples' lengths. Of a
    mixture of experts, only the chosen experts count.
    """

    def __init__(self, method: Method, network: Network) -> None:
        self._method, self._network = method, network
        self._head = network.model.get_output_embeddings()
        self._in_layers = self._in_head = 0.0
        self.head_rows = 0
        """The number of positions that have reached the vocabulary head since the last `collect`."""
        self._hooks = []
        for module in network.modules():
            if isinstance(module, nn.Linear | Conv1D | VocabularyHead):
                weight: Any = module.weight
                size = whole_shape(weight).numel()
                count = partial(self._count, size, weight.requires_grad)
                self._hooks.append(module.register_forward_pre_hook(count))
            elif weights := routed_weights(module):
                count = partial(self._count_routed, weights)
                self._hooks.append(module.register_forward_pre_hook(count, with_kwargs=True))

    def stop_watching(self) -> None:
        """Remove the hooks from the network."""
        for hook in self._hooks:
            hook.remove()

    def collect(self, batches: Sequence[MicroBatch]) -> float:
        """Return the forward and backward FLOPs since the last call, whose passes ran on `batches`."""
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
        """Return the number of positions that the layers run on for a micro-batch, padding included."""
        if self._network.packs:
            return sum(map(len, examples))
        if self._method.architecture.family == "causal":
            return len(examples) * max(map(len, examples))
        targets = [int(example.answer.sum()) for example in examples]
        sources = [len(example) - target for example, target in zip(examples, targets, strict=True)]
        return len(examples) * (max(sources) + max(targets))

    def _count_routed(
        self, weights: list[Any], module: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        """Count a router, or of stacked experts only those that each token has chosen."""
        states, *rest = (value for value in (*inputs, *options.values()) if isinstance(value, Tensor))
        choices = next((value.shape[-1] for value in rest if not value.is_floating_point()), 1)
        for weight in weights:
            self._count(choices * whole_shape(weight)[-2:].numel(), weight.requires_grad, module, (states,))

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
        """Return attention's FLOPs: two products for each attended query-key pair, and four more backward."""
        config = self._method.architecture.config
        return 12 * _attention_width(config) * sum(map(self._method.attended_pairs, examples))


def routed_weights(module: nn.Module) -> list[Any]:
    """Return the matrices of a router or of stacked experts, which no linear layer holds."""
    name = type(module).__name__
    dimensions = 3 if name.endswith("Experts") else 2 if name.endswith(("Router", "Gate")) else None
    return [weight for weight in module.parameters(recurse=False) if len(whole_shape(weight)) == dimensions]


def active_share(network: Network) -> float:
    """Return the share of the network's weights that a token meets, which is 1 without experts."""
    routed = [weight for module in network.modules() for weight in routed_weights(module)]
    top_k = size_of(network.architecture.config, "num_experts_per_tok")
    idle = sum(w.numel() * max(0, 1 - top_k / len(w)) for w in routed if top_k and w.dim() == 3)
    return 1 - idle / sum(weight.numel() for weight in network.parameters())


def _attention_width(config: Any) -> float:
    """Return the heads times the mean width of a key and a value, summed over the layers that attend."""
    heads, stated = size_of(config, "num_attention_heads"), size_of(config, "qk_head_dim")
    key = stated or size_of(config, "head_dim") or size_of(config, "hidden_size") / max(heads, 1)
    kinds = getattr(config, "layer_types", None) or ()
    others = sum(kind in ("linear_attention", "conv", "mamba", "mlp", "moe") for kind in kinds)
    layers = (len(kinds) or size_of(config, "num_hidden_layers")) - others
    return layers * heads * (key + (size_of(config, "v_head_dim") or key)) / 2
