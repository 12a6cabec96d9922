"""Translate between a `Lora` and the names, shapes and settings in peft's files.

peft wraps a module once for each of its bare weights, the first innermost, and flattens a stack's factors to
[experts × rank, inputs] and [outputs, rank × experts].
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.errors import UserError
from dstrain.models.adapters.lora import Lora
from dstrain.models.adapters.targets import BARE, weight_of
from dstrain.models.adapters.token_rows import Rows
from dstrain.storage.tensors import Overlay, Renamed, Shape, TensorSource, read_whole

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_ROWS = ".token_adapter.trainable_tokens_delta"
"""Despite its name, it holds the rows themselves."""


def from_peft(tensors: TensorSource, config: Mapping[str, Any], name: str) -> Lora:
    """Read an adapter from its config and its tensors, without peft's prefix. `name` is for messages."""
    stored = {match[1] for match in map(_FACTOR.fullmatch, tensors.shapes) if match}
    layers = _layers_of_wrappers(stored, config.get("target_parameters") or ())
    ranks = {layer: _setting(config, "rank_pattern", "r", layer) for layer in layers}
    scales = {
        layer: _setting(config, "alpha_pattern", "lora_alpha", layer)
        / (math.sqrt(rank) if config.get("use_rslora") else rank)
        for layer, rank in ranks.items()
    }
    scale = next(iter(scales.values()), 1.0)
    factors = _Factors(
        tensors, layers, ranks, {layer: own / (scale or 1) for layer, own in scales.items()}, name
    )
    rest = [key for key in tensors.shapes if not _FACTOR.fullmatch(key) and not key.endswith(_ROWS)]
    wholes = Renamed(tensors, {re.sub(r"\.(token_adapter\.)?base_layer\.", ".", key): key for key in rest})
    return Lora(factors, factors.rank, scale, _read_rows(tensors, config, name), wholes)


def to_peft(lora: Lora) -> tuple[TensorSource, dict[str, Any]]:
    """Return an adapter's tensors, named as in the base model, and the settings that say what they adapt."""
    bare = [layer for layer in lora.layers if layer.endswith(BARE)]
    rows = {table + _ROWS: torch.stack(list(own.values())) for table, own in lora.rows.items()}
    settings = {
        "target_parameters": [weight_of(layer) for layer in bare] or None,
        "trainable_token_indices": {table: list(own) for table, own in lora.rows.items()} or None,
    }
    return Overlay(_FlatFactors(lora.factors, _wrappers(bare)), _InMemory(rows)), settings


def _wrappers(bare: Collection[str]) -> dict[str, str]:
    """Map each bare layer to the name of peft's wrapper. A module lists its output matrix last."""
    by_module = defaultdict(list)
    for layer in sorted(
        bare, key=lambda layer: ("down_proj" in layer.rpartition(".")[2], layer), reverse=True
    ):
        by_module[layer.rpartition(".")[0]].append(layer)
    return {
        layer: module + ".base_layer" * depth
        for module, layers in by_module.items()
        for depth, layer in enumerate(layers)
    }


def _layers_of_wrappers(stored: Collection[str], parameters: Collection[str]) -> dict[str, str]:
    """Map each layer to its name in the file. `parameters` are the ends of the bare weights' names."""
    modules = {key.replace(".base_layer", "") for key in stored}
    bare = {
        f"{module}.{weight}{BARE}"
        for module in modules
        for owner, _, weight in (parameter.rpartition(".") for parameter in parameters)
        if (f".{module}".endswith(f".{owner}") if owner else module.endswith("experts"))
    }
    wrappers = _wrappers(bare)
    return dict(sorted({**{key: key for key in set(stored) - set(wrappers.values())}, **wrappers}.items()))


def _setting(config: Mapping[str, Any], patterns: str, default: str, layer: str) -> Any:
    """Return a layer's rank or alpha, which a pattern in the config may set apart."""
    key = layer.removesuffix(BARE)
    own = (
        value
        for pattern, value in (config.get(patterns) or {}).items()
        if re.match(rf"(.*\.)?({pattern})$", key)
    )
    return next(own, config[default])


def _read_rows(tensors: TensorSource, config: Mapping[str, Any], name: str) -> Rows:
    indices, rows = config.get("trainable_token_indices") or [], {}
    tables = [key.removesuffix(_ROWS) for key in tensors.shapes if key.endswith(_ROWS)]
    seen: list[Tensor] = []
    for table in sorted(tables, key=lambda table: (not re.search("shared|embed|wte", table), len(table))):
        values = read_whole(tensors, table + _ROWS).float()
        if any(torch.equal(values, other) for other in seen):
            continue  # a module that is tied to the embedding may repeat its rows
        seen.append(values)
        by_table = indices if isinstance(indices, dict) else {table: indices}
        ids = next((own for end, own in by_table.items() if table.endswith(end)), [])
        if len(ids) != len(values):
            raise UserError(f"The adapter {name} has other rows of {table} than its trainable_token_indices.")
        rows[table] = dict(sorted(zip(ids, values, strict=True), key=lambda pair: pair[0]))
    return rows


class _Factors:
    """A `TensorSource` of a file's factors as a `Lora` has them: of one rank, by zeros, and one scale."""

    def __init__(
        self,
        tensors: TensorSource,
        layers: dict[str, str],
        ranks: dict[str, int],
        scales: dict[str, float],
        name: str,
    ) -> None:
        self._tensors, self._layers, self._ranks, self._scales = tensors, layers, ranks, scales
        self.rank = max(ranks.values(), default=1)
        self.shapes: dict[str, Shape] = {}
        for layer, stored in layers.items():
            down, up = (tensors.shapes.get(f"{stored}.lora_{side}.weight", ()) for side in "AB")
            count = down[0] // ranks[layer] if layer.endswith(BARE) and down else 1
            is_stack = count > 1 or (layer.endswith(BARE) and not layer.endswith(f".weight{BARE}"))
            if not (len(down) == len(up) == 2 and down[0] == up[1] == count * ranks[layer]):
                raise UserError(f"The adapter {name} does not fit its own config: see {stored}.")
            experts = (count,) * is_stack
            self.shapes[f"{layer}.lora_A.weight"] = (*experts, self.rank, down[1])
            self.shapes[f"{layer}.lora_B.weight"] = (*experts, up[0], self.rank)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        layer, side, _ = name.rsplit(".", 2)
        values, rank = read_whole(self._tensors, f"{self._layers[layer]}.{side}.weight"), self._ranks[layer]
        if side == "lora_A":
            values = F.pad(values.unflatten(0, (-1, rank)), (0, 0, 0, self.rank - rank))
        else:
            values = F.pad(values.unflatten(1, (rank, -1)).permute(2, 0, 1), (0, self.rank - rank))
            values = values if self._scales[layer] == 1 else values.float() * self._scales[layer]
        return values.reshape(-1)[start:stop]


class _FlatFactors:
    """A `TensorSource` of a `Lora`'s factors as peft's file has them."""

    def __init__(self, factors: TensorSource, wrappers: dict[str, str]) -> None:
        self._factors, self._names = factors, {}
        self.shapes: dict[str, Shape] = {}
        for name, (*experts, rows, columns) in factors.shapes.items():
            layer, side, _ = name.rsplit(".", 2)
            self._names[key := f"{wrappers.get(layer, layer)}.{side}.weight"] = name
            count = math.prod(experts)
            self.shapes[key] = (count * rows, columns) if side == "lora_A" else (rows, columns * count)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        values = read_whole(self._factors, self._names[name])
        is_stacked_up = values.dim() == 3 and name.endswith(".lora_B.weight")
        return (values.permute(1, 2, 0) if is_stacked_up else values).reshape(-1)[start:stop]


class _InMemory:
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        self.shapes: dict[str, Shape] = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self._tensors[name].reshape(-1)[start:stop]
