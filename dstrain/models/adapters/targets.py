"""Choose the layers that LoRA adapts.

A layer is a linear module, or a weight that is in none: a router's, or a stack with a matrix for each expert.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from dstrain.errors import UserError, did_you_mean
from dstrain.models.hf.model_types import model_type_of

ALL_LINEAR = "all-linear"
BARE = "__lora"
"""What follows a weight's name, to name it as a layer."""

_ROUTER = re.compile(r"Router|Gate$|Gating$", re.IGNORECASE)
_STATE_SPACE_MIXER = re.compile(r"(Mamba2?|Bamba|FalconH1)(Mixer|Layer)$")
_READ_BY_KERNELS = ("out_proj", "dt_proj", "x_proj")
"""Mamba's kernels take these layers' weights and never call the layers, so an adapter would be skipped."""
_FEED_FORWARD = re.compile(r"\.(mlp|feed_forward|block_sparse_moe|ffn|shared_mlp|experts|shared_experts?)\.")
_OTHER_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}
"""What the matrices in a stack of experts are called in files that hold the experts one by one."""


def weight_of(layer: str) -> str:
    """Return the name of a layer's weight."""
    return layer.removesuffix(BARE) if layer.endswith(BARE) else f"{layer}.weight"


def is_transposed(model: Any, layer: str) -> bool:
    """Return whether the layer's weight is [inputs, outputs], as in GPT-2 and in gpt-oss's experts."""
    module = model.get_submodule(weight_of(layer).rpartition(".")[0])
    module = getattr(module, "base_layer", module)
    return isinstance(module, Conv1D) or getattr(module, "is_transposed", False)


def inner_layers(model: Any) -> list[str]:
    """Return the model's layers in order, but not the LM head, which the fused loss reads as one matrix."""
    head = model.get_output_embeddings()
    return [
        layer
        for name, module in model.named_modules()
        if module is not head
        for layer in _layers(name, module)
    ]


def _layers(name: str, module: nn.Module) -> Iterator[str]:
    kind, weights = type(module).__name__, dict(module.named_parameters(recurse=False))
    if _ROUTER.search(kind) and "weight" in weights and weights["weight"].dim() == 2:
        yield f"{name}.weight{BARE}"
    elif isinstance(module, nn.Linear | Conv1D):
        yield name
    elif "Expert" in kind:
        yield from (f"{name}.{key}{BARE}" for key, weight in weights.items() if weight.dim() == 3)


def targeted_layers(model: Any, targets: Collection[str]) -> list[str]:
    """Return the layers that `model.adapter.targets` names, in the model's order."""
    layers = inner_layers(model)
    obstacles = _obstacles(model, layers)
    working = [layer for layer in layers if layer not in obstacles]
    if not targets:
        return _default_layers(model, working)
    exact = set(targets) & set(layers)  # as a checkpoint names them
    ends = [target for target in targets if target not in exact]
    for target in ends:
        if target == ALL_LINEAR or _ending_in(working, [target]):
            continue
        if named := _ending_in(layers, [target]):
            raise UserError(
                f"model.adapter.targets: LoRA cannot adapt {target}, since {obstacles[named[0]]}. "
                f"Choose among: {', '.join(short_names(working))}."
            )
        if _ending_in(_table_names(model), [target]):
            raise UserError(
                f"model.adapter.targets: LoRA does not adapt the whole of {target}. "
                "To train some tokens' rows of the embedding and the head, list them in model.adapter.tokens."
            )
        hint = did_you_mean(target, {ALL_LINEAR, *short_names(working)})
        raise UserError(f"model.adapter.targets: the model has no inner linear layer '{target}'. {hint}")
    chosen = exact.union(working if ALL_LINEAR in ends else _ending_in(working, ends))
    return [layer for layer in layers if layer in chosen]


def short_names(layers: Collection[str]) -> list[str]:
    """Return the last parts of the layers' names, as `targets` takes them."""
    return sorted({_spellings(layer)[0].rpartition(".")[2] for layer in layers})


def _default_layers(model: Any, working: list[str]) -> list[str]:
    """Return the type's usual layers and, in a hybrid's blocks that have none of those, the mixer's."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as usual

    linear = [layer for layer in working if not layer.endswith(BARE)]
    ends = model_type_of(model.config).lora_targets or usual.get(model.config.model_type, [])
    if isinstance(ends, str):  # a pattern for the text model within a multimodal one
        ends = re.findall(r"\w+_proj", ends)
    if not (chosen := set(_ending_in(linear, ends))):
        return linear
    for name, block in model.named_modules():
        if isinstance(block, GradientCheckpointingLayer):
            own = [layer for layer in linear if layer.startswith(f"{name}.")]
            if chosen.isdisjoint(own):
                chosen.update(layer for layer in own if not _FEED_FORWARD.search(layer))
    return [layer for layer in linear if layer in chosen]


def _obstacles(model: Any, layers: list[str]) -> dict[str, str]:
    """Map each layer on which an adapter would be skipped, or could not be merged, to the reason."""
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    obstacles = {}
    for layer in layers:
        parent, _, name = layer.rpartition(".")
        owner = model.get_submodule(parent)
        if name in _READ_BY_KERNELS and _STATE_SPACE_MIXER.search(type(owner).__name__):
            obstacles[layer] = "Mamba's kernels read its weight directly"
        elif name == "classifier" and model.config.model_type == "longcat_flash":
            obstacles[layer] = "the router reads its weight directly"
        elif "Grouped" in type(getattr(owner, name, None)).__name__:
            obstacles[layer] = "it is several matrices, each for a group of its inputs"
        elif owners[id(model.get_parameter(weight_of(layer)))] > 1:
            obstacles[layer] = "its weight is tied to another layer's"
    return obstacles


def _ending_in(layers: list[str], ends: Collection[str]) -> list[str]:
    suffixes = tuple(f".{end}" for end in ends)
    return [layer for layer in layers if any(f".{name}".endswith(suffixes) for name in _spellings(layer))]


def _spellings(layer: str) -> list[str]:
    """Return the names that a layer answers to, with the usual one first."""
    if not layer.endswith(BARE):
        return [layer]
    owner, _, name = weight_of(layer).rpartition(".")
    if name == "weight":
        return [owner, f"{owner}.weight"]
    return [f"{owner}.{spelling}" for spelling in (name, *_OTHER_NAMES.get(name, ()))] + [owner]


def _table_names(model: Any) -> list[str]:
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    return [name for name, module in model.named_modules() if module in tables]
