"""LoRA (Hu et al., 2021): add its layers to a model on the meta device, or fold them into its weights."""

import logging
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dstrain.config.adapter import AdapterConfig
from dstrain.errors import UserError
from dstrain.models.adapters.expert_lora import ADAPTER_NAME, Factors, adapt_weights, factor_shapes
from dstrain.models.adapters.targets import (
    ALL_LINEAR,
    BARE,
    inner_layers,
    is_transposed,
    short_names,
    targeted_layers,
    weight_of,
)
from dstrain.models.adapters.token_rows import (
    RUN_OF_ROWS,
    FoldedRows,
    Rows,
    StoredRows,
    read_rows,
    token_tables,
)
from dstrain.models.initialisation import InitialWeights
from dstrain.models.meta_device import on_meta_device
from dstrain.storage.tensors import Overlay, Renamed, TensorSource, read_by_rows, read_whole, strip_prefix

log = logging.getLogger(__name__)

_FACTOR_IN_NETWORK = re.compile(rf"model\.(.+\.lora_[AB])\.{ADAPTER_NAME}\.weight")


@dataclass(frozen=True)
class Lora:
    """The weights of a whole LoRA adapter, which adds `scale * B @ A` to each adapted layer's weight."""

    factors: TensorSource
    """`<layer>.lora_A.weight`, [rank, inputs], and `<layer>.lora_B.weight`, [outputs, rank].

    Those of a stack of experts have the experts as a further, first dimension.
    """
    rank: int
    scale: float
    rows: Rows = field(default_factory=dict)
    """The tokens' rows that replace the base model's."""
    wholes: TensorSource = field(default_factory=Overlay)
    """The weights that replace the base model's whole, as peft saves an embedding after a resize."""

    @classmethod
    def from_weights(cls, weights: TensorSource, config: AdapterConfig) -> "Lora":
        """Pick the adapter's factors and rows out of all of a network's weights."""
        matches = filter(None, map(_FACTOR_IN_NETWORK.fullmatch, weights.shapes))
        factors = Renamed(weights, {f"{match[1]}.weight": match[0] for match in matches})
        return cls(factors, config.rank, config.scale, read_rows(strip_prefix("model.", weights)))

    @property
    def layers(self) -> list[str]:
        """The names of the adapted layers, sorted."""
        return sorted({name.rsplit(".", 2)[0] for name in self.factors.shapes})

    def in_network(self) -> TensorSource:
        """The factors and rows under the names that an adapted network gives them."""
        names = {
            f"model.{name.removesuffix('weight')}{ADAPTER_NAME}.weight": name for name in self.factors.shapes
        }
        rows = StoredRows({f"model.{table}": own for table, own in self.rows.items()})
        return Overlay(Renamed(self.factors, names), rows)

    def check_fit(self, model: Any, name: str) -> None:
        """Refuse an adapter that was made for a model of another shape."""
        expected: dict[str, tuple[int, ...]] = {}
        for layer in set(inner_layers(model)) & set(self.layers):
            sides = f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"
            expected.update(zip(sides, factor_shapes(model, layer, self.rank), strict=True))
        unfit = [key for key, _ in sorted(expected.items() ^ self.factors.shapes.items())]
        widths = {
            table: sharers[0].get_parameter("weight").shape[1:]
            for table, sharers in token_tables(model).items()
        }
        unfit += [
            t for t, own in self.rows.items() if any(row.shape != widths.get(t) for row in own.values())
        ]
        own = model.state_dict()
        unfit += [
            key
            for key, shape in self.wholes.shapes.items()
            if key not in own or own[key].shape[1:] != shape[1:]
        ]
        if unfit:
            raise UserError(
                f"The adapter {name} is not plain LoRA on its base model's inner layers: "
                f"{unfit[0]} does not fit. Check its base model, or merge it with peft first."
            )


def add_lora(
    model: Any, weights: TensorSource, config: AdapterConfig, seed: int, start: Lora | None
) -> TensorSource:
    """Freeze a model on the meta device, add LoRA layers to it, and return the source of all its weights.

    `weights` are the model's own. The adapter continues from `start`, which must have the layers, rank and
    scale that `config` asks for, or else is initialised from `seed`.
    """
    import peft  # takes a second to import, so only runs with LoRA do

    layers = _continued_layers(model, config, start) if start else targeted_layers(model, config.targets)
    linear = [layer for layer in layers if not layer.endswith(BARE)]
    bare = [layer for layer in layers if layer.endswith(BARE)]
    if bare and config.dropout:
        log.warning("model.adapter.dropout applies to linear layers only, not to experts or routers.")
    model.requires_grad_(False)
    with on_meta_device():
        if linear:
            peft.inject_adapter_in_model(peft_config(model, linear, config), model, ADAPTER_NAME)
        adapt_weights(model, bare, config.rank, config.scale)  # after peft, which freezes all but its own

    def initialise(module: nn.Module) -> None:
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.reset_lora_parameters(ADAPTER_NAME, init_lora_weights=True)
        elif isinstance(module, Factors):
            module.reset_parameters()

    adapter = start or Lora.from_weights(InitialWeights(model, initialise, seed, "model."), config)
    return Overlay(adapter.in_network(), Renamed(weights, _wrapped_names(weights.shapes, set(linear))))


def adapted_layers(names: Collection[str]) -> tuple[str, ...]:
    """Return, sorted, the layers that have factors among the `names` of a network's weights."""
    matches = filter(None, map(_FACTOR_IN_NETWORK.fullmatch, names))
    return tuple(sorted({match[1].rpartition(".")[0] for match in matches}))


def peft_config(model: Any, layers: list[str], config: AdapterConfig, **more: Any) -> Any:
    """Return the `peft.LoraConfig` that adapts the linear `layers`. `more` sets its other fields."""
    import peft

    return peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or config.rank,
        lora_dropout=0.0
        if more.get("target_parameters")
        else config.dropout,  # peft refuses the two together
        target_modules=layers,
        fan_in_fan_out=bool(layers) and is_transposed(model, layers[0]),
        **more,
    )


def without_lora(weights: TensorSource) -> TensorSource:
    """Return an adapted network's weights without the adapter's, under their names without peft."""
    names = [
        name
        for name in weights.shapes
        if not (_FACTOR_IN_NETWORK.fullmatch(name) or RUN_OF_ROWS.fullmatch(name))
    ]
    return Renamed(weights, {name.replace(".base_layer.", "."): name for name in names})


class FoldedWeights:
    """A `TensorSource` of `weights` with `lora` added in, in fp32 and only for the rows that are read."""

    def __init__(self, weights: TensorSource, lora: Lora, model: Any) -> None:
        self._weights, self._lora, self._model = FoldedRows(weights, lora.rows, model), lora, model
        self._layers = {f"model.{weight_of(layer)}": layer for layer in lora.layers}
        self.shapes = weights.shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        values = self._weights.read(name, start, stop)
        if name not in self._layers:
            return values
        update = read_by_rows(self.shapes[name], start, stop, partial(self._update_rows, self._layers[name]))
        return values.float() + update

    def _update_rows(self, layer: str, first: int, end: int) -> Tensor:
        """Return the update of some rows of a matrix, or of some experts of a stack."""
        down, up = (read_whole(self._lora.factors, f"{layer}.lora_{side}.weight") for side in "AB")
        left, right = (down.mT, up.mT) if is_transposed(self._model, layer) else (up, down)
        right = right[first:end] if right.dim() == 3 else right
        return self._lora.scale * left[first:end].to(torch.float32) @ right.to(torch.float32)


def _continued_layers(model: Any, config: AdapterConfig, start: Lora) -> list[str]:
    """Return the layers of `start`, or refuse a `config` that asks for another adapter."""
    asked = set(targeted_layers(model, config.targets or start.layers))
    linear = {layer for layer in asked if not layer.endswith(BARE)}
    is_alike = set(start.layers) in ([asked, linear] if ALL_LINEAR in config.targets else [asked])
    if is_alike and start.rank == config.rank and math.isclose(start.scale, config.scale):
        return targeted_layers(model, start.layers)
    settings = f"rank: {start.rank}, alpha: {start.scale * start.rank:.10g}"
    raise UserError(
        f"model.name is a LoRA adapter on {', '.join(short_names(start.layers))}, with other settings than "
        f"model.adapter. To continue it, set model.adapter={{{settings}, targets: []}}. "
        "For a new adapter on top of it, start from an export made with --merge."
    )


def _wrapped_names(names: Collection[str], layers: Collection[str]) -> dict[str, str]:
    """From each weight's name once peft has wrapped the layers, to its name before."""
    wrapped = {}
    for name in names:
        owner, _, attribute = name.rpartition(".")
        wrapped[f"{owner}.base_layer.{attribute}" if owner.removeprefix("model.") in layers else name] = name
    return wrapped
