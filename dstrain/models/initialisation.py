"""Randomly initialised weights that depend only on the seed and their name, not on the number of ranks."""

import copy
import math
from collections.abc import Callable

import torch
import xxhash
from torch import Tensor, nn

from dstrain.errors import UserError
from dstrain.models.meta_device import set_parameter


def reset_parameters(module: nn.Module) -> None:
    """Initialise one module by PyTorch's convention: call its `reset_parameters`, if it has one."""
    if callable(reset := getattr(module, "reset_parameters", None)):
        reset()


class InitialWeights:
    """A `TensorSource` that initialises a module's parameters as they are read, holding one at a time.

    Args:
        module: A module on the meta device. It is copied, and not changed.
        initialise: Initialises one submodule in place. For a parameter, it is called on the module that owns
            it and then on each ancestor.
        seed: With a parameter's name in `module`, it seeds that parameter's values.
        prefix: Goes before each name in this source, such as `model.`.
    """

    def __init__(
        self, module: nn.Module, initialise: Callable[[nn.Module], None], seed: int, prefix: str
    ) -> None:
        self._module = copy.deepcopy(module)  # the original is about to get real weights
        self._initialise, self._seed, self._prefix = initialise, seed, prefix
        parameters = module.named_parameters(remove_duplicate=False)
        self.shapes = {prefix + name: tuple(parameter.shape) for name, parameter in parameters}
        self._latest: tuple[str, Tensor] | None = None

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if self._latest is None or self._latest[0] != name:
            self._latest = None
            self._latest = name, self._create(name.removeprefix(self._prefix))
        return self._latest[1].view(-1)[start:stop]

    def _create(self, name: str) -> Tensor:
        on_meta_device = self._module.get_parameter(name)
        real = nn.Parameter(torch.full(on_meta_device.shape, math.nan), requires_grad=False)
        set_parameter(self._module, name, real)
        path = name.split(".")
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(xxhash.xxh32_intdigest(name.encode(), self._seed))
            for depth in reversed(range(len(path))):  # a parent may overrule its child, as in T5
                self._initialise(self._module.get_submodule(".".join(path[:depth])))
        set_parameter(self._module, name, on_meta_device)
        if real.isnan().any():
            raise UserError(f"Nothing initialises {name}. Give its module a reset_parameters method.")
        return real.data
