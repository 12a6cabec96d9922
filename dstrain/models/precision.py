"""Keep in fp32 what transformers does, and round what it rounds, though the engine has one dtype for weights.

A network is built in fp32. Its parameters then take the run's dtype, and its buffers stay as they are.
"""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")


def prepare_for_any_dtype(model: Any) -> None:
    """Change a model on the meta device, so that it runs rightly with weights in bf16."""
    for module in model.modules():
        kind = type(module).__name__
        for name in _ROUTER_BIASES:  # rounded, they would change which experts are chosen
            if (bias := module._parameters.get(name)) is not None and not bias.requires_grad:
                delattr(module, name)
                module.register_buffer(name, torch.zeros(bias.shape))
        if kind.endswith("Router") and type(getattr(module, "classifier", None)) is nn.Linear:
            module.classifier.__class__ = _WideningLinear
        if kind.endswith("SinusoidalPositionalEmbedding") and not module._parameters:
            module.register_forward_hook(_InDtypeOf(model))


class _WideningLinear(nn.Linear):
    """Computes in its input's dtype. Switch's and NLLB's routers would cast a sharded weight in place."""

    def forward(self, states: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(states.dtype)
        return F.linear(states, self.weight.to(states.dtype), bias)

    def to(self, *arguments: Any, **options: Any) -> Self:
        return self


class _InDtypeOf:
    """A forward hook that rounds a module's output to the dtype of a model's weights."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __call__(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output.to(next(self._model.parameters()).dtype)
