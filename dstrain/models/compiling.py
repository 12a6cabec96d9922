"""`train.compile`: run each Transformer layer through `torch.compile`, to fuse its passes over memory.

The layers of a model share their code, and so their compiled graphs. ZeRO-3's all-gathers, gradient
checkpointing and attention stay outside those graphs, which therefore depend on nothing but the number of
tokens.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from dstrain.errors import first_line
from dstrain.models.network import Network

log = logging.getLogger(__name__)


def compile_layers(network: Network, device: torch.device) -> None:
    """Make the network's layers run compiled in training mode, or warn if that is not possible.

    Validation and generation have other shapes, and stay uncompiled.
    """
    layers = [module for module in network.model.modules() if isinstance(module, GradientCheckpointingLayer)]
    obstacle = _compiler_failure(device) if network.packs else "the model takes the plain path"
    if obstacle:
        log.warning(f"train.compile is set, but training goes on without it: {obstacle}.")
        return
    from torch.fx.experimental import _config as shapes

    shapes.use_duck_shape = False  # or a batch with as many tokens as the model is wide would tie the two
    # Some of transformers' wrappers serve several modules, each with and without a gradient.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 16)
    for layer in layers:
        weights = [(owner, name) for owner in layer.modules() for name in owner._parameters]
        layer.forward = partial(_forward, layer, partial(_run_compiled, layer, weights))


def _forward(layer: Any, compiled: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not layer.training:
        return type(layer).forward(layer, *arguments, **options)
    if layer.gradient_checkpointing and torch.is_grad_enabled():
        return layer._gradient_checkpointing_func(partial(compiled, **options), *arguments)
    return compiled(*arguments, **options)


def _run_compiled(layer: Any, weights: list[tuple[nn.Module, str]], *arguments: Any, **options: Any) -> Any:
    for owner, name in weights:  # in a recomputed layer, reading a weight gathers it; a graph's reads do not
        if not isinstance(owner, nn.Embedding):
            getattr(owner, name)
    without_checkpointing = layer.__class__.forward.__wrapped__
    return _compiled(without_checkpointing)(layer, *arguments, **options)


@cache
def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(forward, dynamic=True)


def _compiler_failure(device: torch.device) -> str | None:
    """Return why `torch.compile` does not work on this device, or None if it does."""

    def probe(values: Tensor) -> Tensor:
        return values.sin() + 1

    try:
        torch.compile(probe, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:  # no C++ compiler, no Triton, no Python headers: all mean the same
        return f"nothing can be compiled here ({first_line(error)})"
    return None
