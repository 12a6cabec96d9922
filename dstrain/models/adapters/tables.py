"""Apply what a LoRA adapter holds besides its factors, once the vocabulary has its final size."""

import math
from typing import Any

import torch
from torch import nn

from dstrain.config.adapter import AdapterConfig
from dstrain.errors import UserError
from dstrain.models.adapters.lora import Lora
from dstrain.models.adapters.token_rows import FoldedRows, add_token_rows, token_ids
from dstrain.models.hf.architecture import Architecture
from dstrain.models.meta_device import parameter_aliases
from dstrain.storage.tensors import Overlay, Renamed, TensorSource

_PIECE = 1 << 22


def adapt_tables(
    model: Any,
    architecture: Architecture,
    weights: TensorSource,
    config: AdapterConfig | None,
    saved: Lora | None,
) -> TensorSource:
    """Train the rows that `config` lists, or without one fold in the rows and whole weights of `saved`.

    `model` is a network's, on the meta device, and `weights` are that network's. Returns their new source.
    """
    if saved:
        _check_sizes(model, saved, architecture.name)
    if config is None:
        return FoldedRows(_with_wholes(model, weights, saved), saved.rows, model) if saved else weights
    if saved and (changed := changed_wholes(saved, weights)):
        raise UserError(
            f"The adapter {architecture.name} holds its own {changed[0]}, which further LoRA training "
            "cannot keep. Leave model.adapter out to train in full, or merge it with peft first."
        )
    if not (config.tokens or (saved and saved.rows)):
        return weights
    own = [token for rows in saved.rows.values() for token in rows] if saved else []
    return add_token_rows(model, weights, token_ids([*config.tokens, *own], architecture))


def changed_wholes(lora: Lora, base: TensorSource) -> list[str]:
    """Return the names of the adapter's whole weights that are not copies of those of its `base` network."""
    return [name for name in lora.wholes.shapes if not _is_same(lora.wholes, name, base, f"model.{name}")]


def _check_sizes(model: Any, saved: Lora, name: str) -> None:
    own = model.state_dict()
    sizes = {key: shape[0] for key, shape in saved.wholes.shapes.items() if key in own and shape}
    sizes |= {f"{t}.weight": max(len(own[f"{t}.weight"]), max(rows) + 1) for t, rows in saved.rows.items()}
    for key, size in sizes.items():
        if size != len(own[key]):
            raise UserError(
                f"The adapter {name} is for a model whose {key} has {size:,} rows, and its base has "
                f"{len(own[key]):,}. Check its base model, or merge it with peft first."
            )


def _with_wholes(model: Any, weights: TensorSource, saved: Lora) -> TensorSource:
    """Overlay the saved weights. A head that then differs from the embedding it was tied to is untied."""
    wholes = saved.wholes
    head = model.get_output_embeddings()
    head_name = next(f"{name}.weight" for name, module in model.named_modules() if module is head)
    names = {f"model.{name}": name for name in wholes.shapes}
    for aliases in parameter_aliases(model).values():
        others = [name for name in aliases if name != head_name]
        if leader := next((name for name in others if name in wholes.shapes), None):
            names |= {f"model.{name}": leader for name in others}
        if others and head_name in aliases:
            table = f"model.{others[0]}"
            weights = Overlay(Renamed(weights, {f"model.{head_name}": table}), weights)
            both = Overlay(Renamed(wholes, names), weights)
            if set(aliases) & set(wholes.shapes) and not _is_same(both, table, both, f"model.{head_name}"):
                head.weight = nn.Parameter(torch.empty_like(head.weight))
    return Overlay(Renamed(wholes, names), weights)


def _is_same(one: TensorSource, name: str, other: TensorSource, other_name: str) -> bool:
    if one.shapes[name] != other.shapes.get(other_name):
        return False
    size = math.prod(one.shapes[name])
    spans = ((start, min(start + _PIECE, size)) for start in range(0, size, _PIECE))
    return all(torch.equal(one.read(name, *s).float(), other.read(other_name, *s).float()) for s in spans)
