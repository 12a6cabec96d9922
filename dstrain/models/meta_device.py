"""Build modules on the meta device, and give them real weights one tensor at a time."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers.initialization import no_init_weights

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.randn)
_HUGE = 1 << 26


class _HugeWeightsOnMeta(TorchFunctionMode):
    """Never allocate the tensor of a huge parameter. One layer's experts can exceed the host's memory.

    Only the call shows what a tensor is for: buffers this large, such as masks, are filled and not 3-D.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _FACTORIES:
            weightless = function(*args, **kwargs | {"device": "meta"})
            if weightless.numel() >= _HUGE and (function is torch.empty or weightless.dim() == 3):
                return weightless
        return function(*args, **kwargs)


@contextmanager
def on_meta_device() -> Iterator[None]:
    """Modules built in this block get parameters on the meta device, but real buffers."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta), no_init_weights(), _HugeWeightsOnMeta():
        yield


def parameter_aliases(module: nn.Module) -> dict[str, list[str]]:
    """Map each parameter's first name to all of its names. Tied weights have several.

    Example:
        >>> pair = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
        >>> pair[1].weight = pair[0].weight
        >>> parameter_aliases(pair)
        {'0.weight': ['0.weight', '1.weight']}
    """
    names = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return {aliases[0]: aliases for aliases in names.values()}


def set_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Replace the parameter at the dotted path `name`. Modules that were tied to it keep the old one."""
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, parameter)


def materialise(parameter: nn.Parameter, values: Tensor) -> None:
    """Give a meta parameter real values in place, so that every module tied to it has them."""
    torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))
