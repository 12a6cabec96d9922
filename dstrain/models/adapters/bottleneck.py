"""Bottleneck adapters as in Jang et al. (2023): one after each self-attention and feed-forward block."""

import re
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.config.adapter import AdapterConfig
from dstrain.errors import UserError
from dstrain.models.hf.model_types import model_type_of
from dstrain.models.initialisation import InitialWeights
from dstrain.models.meta_device import on_meta_device
from dstrain.storage.tensors import Overlay, Renamed, Shape, TensorSource

_STARTING_DEVIATION = 0.01


class Bottleneck(nn.Module):
    """One adapter layer: a residual MLP that narrows the hidden states by the factor `reduction`."""

    def __init__(self, width: int, reduction: int) -> None:
        super().__init__()
        narrow = max(width // reduction, 1)
        self.down, self.up = nn.Linear(width, narrow), nn.Linear(narrow, width)

    def forward(self, states: Tensor) -> Tensor:
        return states + self.up(F.gelu(self.down(states), approximate="tanh"))


@dataclass(frozen=True)
class Bottlenecks:
    """The weights and the settings of a whole bottleneck adapter."""

    tensors: TensorSource
    """Named `<layer>.bottleneck.<down or up>.<weight or bias>`. Trained norms keep their usual names."""
    config: AdapterConfig

    @classmethod
    def from_weights(cls, weights: TensorSource, model: Any, config: AdapterConfig) -> "Bottlenecks":
        """Pick the adapter's tensors out of all of a network's weights."""
        return cls(Renamed(weights, {name: f"model.{name}" for name in _shapes(model, config)}), config)

    def in_network(self) -> TensorSource:
        """Return the tensors under the names that a network gives them."""
        return Renamed(self.tensors, {f"model.{name}": name for name in self.tensors.shapes})

    def check_fit(self, model: Any, name: str) -> None:
        """Refuse an adapter that was made for a model of another shape. `name` is for the message."""
        if unfit := sorted(_shapes(model, self.config).items() ^ self.tensors.shapes.items()):
            raise UserError(
                f"The adapter {name} was made for a model of another shape: {unfit[0][0]} does not fit. "
                "Check its base model."
            )


def add_bottlenecks(
    model: Any, weights: TensorSource, config: AdapterConfig, seed: int, start: Bottlenecks | None
) -> TensorSource:
    """Freeze a model on the meta device, add bottlenecks to it, and return the source of all its weights.

    `weights` are the model's own. The adapter continues from `start`, or else is initialised from `seed`.
    With `config.train_norms`, the norms stay trainable.
    """
    if start and start.config != config:
        raise UserError(
            "model.name is a bottleneck adapter, which can only go on as itself. Set model.adapter="
            f"{{kind: bottleneck, reduction: {start.config.reduction}, "
            f"train_norms: {str(start.config.train_norms).lower()}}}."
        )
    model.requires_grad_(False)
    for parameter in _trained_norms(model, config).values():
        parameter.requires_grad_()
    for name, bottleneck in new_bottlenecks(model, config).items():
        # A child and a hook, unlike a wrapper, leave the names of the model's own weights as they are.
        layer = model.get_submodule(name)
        layer.bottleneck = bottleneck
        layer.register_forward_hook(_through_bottleneck)
    if start:
        return Overlay(start.in_network(), weights)
    return Overlay(weights, InitialWeights(model, _initialise, seed, "model."))


def new_bottlenecks(model: Any, config: AdapterConfig) -> dict[str, Bottleneck]:
    """Create the bottlenecks on the meta device, keyed by the name of the linear layer that each follows."""
    names, row = [name for name, _ in model.named_modules()], model_type_of(model.config)
    attention, feed_forward = (
        list(filter(re.compile(end).search, names)) for end in (row.attention_output, row.feed_forward_output)
    )
    if not attention or len(attention) != len(feed_forward):
        raise UserError(
            f"dstrain cannot tell where the sublayers of a {model.config.model_type} model end, so it has no "
            "place for bottleneck adapters. Use model.adapter.kind=lora."
        )
    with on_meta_device():
        return {
            name: Bottleneck(model.config.hidden_size, config.reduction) for name in attention + feed_forward
        }


def _through_bottleneck(layer: Any, inputs: Any, output: Tensor) -> Tensor:
    return layer.bottleneck(output)


def _initialise(module: nn.Module) -> None:
    if isinstance(module, Bottleneck):
        for layer in (module.down, module.up):
            layer.weight.normal_(std=_STARTING_DEVIATION)
            layer.bias.zero_()


def _trained_norms(model: Any, config: AdapterConfig) -> dict[str, nn.Parameter]:
    return {
        name: parameter
        for owner, module in model.named_modules()
        if config.train_norms and type(module).__name__.endswith("Norm")
        for name, parameter in module.named_parameters(owner)
    }


def _shapes(model: Any, config: AdapterConfig) -> dict[str, Shape]:
    parameters = _trained_norms(model, config)
    for layer, bottleneck in new_bottlenecks(model, config).items():
        parameters.update(bottleneck.named_parameters(f"{layer}.bottleneck"))
    return {name: tuple(parameter.shape) for name, parameter in parameters.items()}
