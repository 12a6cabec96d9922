"""The load-balancing loss of a mixture of experts, in a form that does not depend on the batch.

transformers pools the tokens of a whole batch, so its loss changes with the number of ranks and the size of a
micro-batch. Here each example gets the loss that transformers would give it alone.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dstrain.distributed.devices import to_device
from dstrain.models.attention.packing import Packing
from dstrain.models.hf.model_types import ModelType


class Routing:
    """Collects the load-balancing losses of a network's forward passes. A dense model has none."""

    def __init__(self, model: Any, model_type: ModelType) -> None:
        weight = getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", None))
        self._top_k = model_type.experts_per_token(model)
        self.has_loss = bool(weight is not None and self._top_k and _has_routers(model))
        """Whether transformers defines the loss. It does not where a bias balances, as in DeepSeek-V3."""
        self.default_weight = float(weight or 0) * self.has_loss
        self._passes: list[Tensor] | None = None

    @property
    def options(self) -> dict[str, bool]:
        """The keyword arguments for the model's forward pass, which make it return what `record` needs."""
        return {"output_router_logits": True} if self._is_recording else {}

    @contextmanager
    def recording(self, enabled: bool = True) -> Iterator[list[Tensor]]:
        """Yield a list that gains, for each pass with gradients in the block, the losses of its spans."""
        passes: list[Tensor] = []
        self._passes = passes if enabled else None
        try:
            yield passes
        finally:
            self._passes = None

    def record(self, logits: Sequence[Tensor] | None, packing: Packing, slots: Tensor | None = None) -> None:
        """Record one pass, from each layer's router logits. `slots` picks a padded batch's real tokens."""
        if self._passes is not None and self._is_recording and logits:
            rows = [layer.flatten(0, -2) for layer in logits]
            real = rows if slots is None else [layer.index_select(0, slots) for layer in rows]
            self._passes.append(balancing_losses(real, packing, self._top_k))

    @property
    def _is_recording(self) -> bool:
        return self._passes is not None and torch.is_grad_enabled()


def balancing_losses(logits: Sequence[Tensor], packing: Packing, top_k: int) -> Tensor:
    """Return each span's loss (Fedus et al., 2022), from each layer's logits as [tokens, experts].

    That is E Σ f P over the E experts, where f is the share of the span's tokens that choose the expert, and
    P their mean probability for it. Both are means over the layers. Even routing gives `top_k`.

    Example:
        >>> one_sided = torch.tensor([[50.0, 0.0], [50.0, 0.0], [50.0, 0.0], [0.0, 50.0]])
        >>> balancing_losses([one_sided], Packing([2, 2], torch.device("cpu")), top_k=1).tolist()
        [2.0, 1.0]
    """
    probabilities = torch.stack(list(logits)).softmax(2, dtype=torch.float32)
    chosen = torch.zeros_like(probabilities).scatter_(2, probabilities.detach().topk(top_k).indices, 1.0)
    by_token = torch.stack([chosen.mean(0), probabilities.mean(0)], dim=1)
    span, lengths = (to_device(part, packing.device) for part in (packing.span, packing.lengths))
    sums = by_token.new_zeros(len(lengths), *by_token.shape[1:]).index_add(0, span, by_token)
    return (sums[:, 0] * sums[:, 1]).sum(1) * sums.shape[2] / lengths.square()


def weighted_sum(passes: Sequence[Tensor], weights: Sequence[int], device: torch.device) -> Tensor:
    """Sum the losses of `Routing.recording`, with a weight for each example.

    A pass that holds the examples several times over, as diffusion's views do, counts as the mean of those.
    """
    total = torch.zeros((), device=device)
    for losses in passes:
        repeated = np.resize(weights, len(losses)) * len(weights) / len(losses)
        total = total + losses @ to_device(repeated.astype(np.float32), device)
    return total


def avoid_unaligned_kernel(model: Any) -> None:
    """Make the experts run one by one if their widths do not suit PyTorch's grouped matrix product."""
    for module in model.modules():
        if hasattr(module, "is_concatenated"):  # transformers' mark of experts that have several kernels
            matrices = [weight for weight in module.parameters(recurse=False) if weight.dim() == 3]
            if any(size % 8 for weight in matrices for size in weight.shape[1:]):
                module.config._experts_implementation = "eager"


def _has_routers(model: Any) -> bool:
    """Whether any layer has experts: the same class may be dense under another config."""
    tables = (getattr(module, "_can_record_outputs", None) or {} for module in model.modules())
    routers = tuple({table["router_logits"].target_class for table in tables if "router_logits" in table})
    return any(isinstance(module, routers) for module in model.modules())
