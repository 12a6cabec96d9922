"""Give every rank the same gradients in the same order, though a layer's control flow depends on the data.

In a layer that loops over the experts that its tokens chose, autograd gives an unused expert no gradient, and
the others theirs in an order of its own. The ranks' reduce-scatters would then not match.
"""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dstrain.engine.collectives import Reducer
from dstrain.engine.internals import whole_shape
from dstrain.engine.units import gather_units


class OrderedReducer:
    """Holds a layer's gradients until the backward pass has left the layer, and then reduces them all.

    They go to `reducer` in the order of the layer's weights, with zeros for those that have none.
    """

    def __init__(self, network: nn.Module, reducer: Reducer, device: torch.device) -> None:
        self._reducer, self._device = reducer, device
        units = gather_units(network)
        owners = Counter(id(weight) for weights in units.values() for weight in weights)
        self._weights = {
            layer: [
                weight for weight in reversed(weights) if weight.requires_grad and owners[id(weight)] == 1
            ]
            for layer, weights in units.items()
            if any(layer.children()) and len(weights) > len(layer._parameters)
        }
        self._ordered = {id(weight) for weights in self._weights.values() for weight in weights}
        self._held: dict[int, tuple[Any, Tensor]] = {}
        self._calls: Counter[nn.Module] = Counter()
        """For each layer, the calls that the backward pass has yet to leave. Some models loop over theirs."""
        self.hooks = [
            layer.register_forward_pre_hook(self._enter, with_kwargs=True) for layer in self._weights
        ]

    def add(self, weight: Any, gradient: Tensor) -> None:
        """As `Reducer.add`."""
        if id(weight) in self._ordered:
            self._held[id(weight)] = weight, gradient
        else:
            self._reducer.add(weight, gradient)

    def finish(self) -> None:
        """As `Reducer.finish`."""
        for layer in reversed(list(self._calls)):  # those whose inputs need no gradient
            self._send(layer)
        self._reducer.finish()
        while self._held:  # of weights that are also read outside their layer
            self._reducer.add(*self._held.popitem()[1])
        self._reducer.finish()

    def _enter(self, layer: nn.Module, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
        is_recomputed = torch._C._current_graph_task_id() != -1
        if is_recomputed or not torch.is_grad_enabled():
            return
        self._calls[layer] += 1
        # Autograd runs later nodes first, so it reaches an input's node after all those of the layer.
        inputs = (value for value in (*arguments, *options.values()) if isinstance(value, Tensor))
        if (first := next((tensor for tensor in inputs if tensor.grad_fn), None)) is not None:
            first.register_hook(partial(self._leave, layer))

    def _leave(self, layer: nn.Module, gradient: Tensor) -> None:
        self._calls[layer] -= 1
        if not self._calls[layer]:
            self._send(layer)

    def _send(self, layer: nn.Module) -> None:
        del self._calls[layer]
        for weight in self._weights[layer]:
            held = self._held.pop(id(weight), None)
            zeros = partial(torch.zeros, whole_shape(weight), dtype=weight.dtype, device=self._device)
            self._reducer.add(weight, held[1] if held else zeros())
