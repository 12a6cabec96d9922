"""What is random in a model besides dropout: LayerDrop, and the jitter of a mixture of experts' routers."""

import random
from typing import Any

from torch import Tensor, nn

_JITTERS = ("jitter_noise", "input_jitter_noise", "router_jitter_noise", "moe_jitter_eps")


class LayerDrop:
    """Makes every rank skip the same layers, since a rank that skipped one alone would miss its all-gather.

    transformers skips a layer `if torch.rand([]) < self.layerdrop`, from the generator that dropout also
    draws from, and that differs between ranks. So each rate is replaced by an object that ignores the number
    which it is compared with, and draws its own.
    """

    def __init__(self, network: nn.Module) -> None:
        self._generator = random.Random()
        for module in _with_layer_drop(network):
            module.layerdrop = _SharedRate(module.layerdrop, self._generator)

    def seed(self, seed: int, step: int) -> None:
        """Call before each micro-batch. All those of a step then skip the same layers."""
        self._generator.seed(f"{seed} {step}")


class _SharedRate:
    def __init__(self, rate: float, generator: random.Random) -> None:
        self._rate, self._generator = rate, generator

    def __gt__(self, other: Tensor | float) -> bool:
        return self._rate > (self._generator.random() if isinstance(other, Tensor) else other)


def remove_randomness(network: nn.Module) -> None:
    """Turn off LayerDrop and the routers' jitter, for `model.dropout: 0`."""
    for module in _with_layer_drop(network):
        module.layerdrop = 0.0
    for module in network.modules():
        # To zero the jitter would change the model: Phi-3.5-MoE also uses it as a threshold.
        if any(getattr(module, name, None) for name in _JITTERS):
            module.register_forward_pre_hook(_as_in_inference)


def _as_in_inference(module: nn.Module, inputs: Any) -> None:
    module.training = False


def _with_layer_drop(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if getattr(module, "layerdrop", 0) > 0]
