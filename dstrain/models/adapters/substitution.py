"""Run a module on changed copies of its frozen weights. This adapts weights that no linear layer holds."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Change = tuple[Callable[..., Tensor], Callable[[], Sequence[Tensor]]]
"""A function of a weight and some operands that gives the changed weight, and what gives those operands."""


def substitute(module: nn.Module, changes: dict[str, Change], *, recompute: bool = False) -> None:
    """Have `module` use changed weights, by name, while it runs.

    With `recompute` the backward pass runs the module again. Autograd would otherwise keep every layer's
    changed weights, unsharded, until then.
    """
    module.forward = partial(_forward, module, changes, recompute)


def _forward(
    module: nn.Module, changes: dict[str, Change], recompute: bool, *inputs: Any, **options: Any
) -> Any:
    weights = {name: getattr(module, name) for name in module._parameters}
    operands = {name: source() for name, (_, source) in changes.items()}
    names, counts = list(weights), {name: len(tensors) for name, tensors in operands.items()}

    def run(*flat: Any) -> Any:
        arguments = iter(flat)
        own = {name: next(arguments) for name in names}
        for name, (change, _) in changes.items():
            own[name] = change(own[name], *islice(arguments, counts[name]))
        vars(module).update(own)  # an instance's attributes come before its parameters
        try:
            return type(module).forward(module, *arguments, **options)
        finally:
            for name in own:
                del vars(module)[name]

    flat = *weights.values(), *chain(*operands.values()), *inputs
    if recompute and torch.is_grad_enabled():  # as arguments, sharded weights are gathered again in time
        return checkpoint(run, *flat, use_reentrant=False, determinism_check="none")
    return run(*flat)
