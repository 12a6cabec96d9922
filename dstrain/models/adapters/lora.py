"""LoRA (Hu et al., 2021): add peft's layers to a model on the meta device, or fold them into its weights."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dstrain.config.adapter import AdapterConfig
from dstrain.errors import UserError, did_you_mean
from dstrain.models.hf.model_types import model_type_of
from dstrain.models.initialisation import InitialWeights
from dstrain.models.meta_device import on_meta_device
from dstrain.storage.tensors import Overlay, Renamed, TensorSource, read_by_rows, read_whole

ALL_LINEAR = "all-linear"
_NAME = "default"
"""What peft calls a model's only adapter."""
_FACTOR_IN_NETWORK = re.compile(rf"model\.(.+\.lora_[AB])\.{_NAME}\.weight")


@dataclass(frozen=True)
class Lora:
    """The weights of a whole LoRA adapter, which adds `scale * B @ A` to each adapted layer's weight."""

    factors: TensorSource
    """`<layer>.lora_A.weight`, [rank, inputs], and `<layer>.lora_B.weight`, [outputs, rank]."""
    rank: int
    scale: float

    @classmethod
    def from_weights(cls, weights: TensorSource, config: AdapterConfig) -> "Lora":
        """Pick the adapter's factors out of all of a network's weights."""
        matches = filter(None, map(_FACTOR_IN_NETWORK.fullmatch, weights.shapes))
        factors = Renamed(weights, {f"{match[1]}.weight": match[0] for match in matches})
        return cls(factors, config.rank, config.scale)

    @property
    def layers(self) -> list[str]:
        """The names of the adapted linear layers, sorted."""
        return sorted({name.rsplit(".", 2)[0] for name in self.factors.shapes})

    def in_network(self) -> TensorSource:
        """The factors under the names that a network with peft's layers gives them."""
        names = {f"model.{name.removesuffix('weight')}{_NAME}.weight": name for name in self.factors.shapes}
        return Renamed(self.factors, names)

    def check_fit(self, model: Any, name: str) -> None:
        """Refuse an adapter that was made for a model of another shape."""
        layers, expected = _linear_layers(model), {}
        for layer in layers.keys() & self.layers:
            outputs, inputs = layers[layer].weight.shape[:: -1 if _is_transposed(model, layer) else 1]
            expected[f"{layer}.lora_A.weight"] = (self.rank, inputs)
            expected[f"{layer}.lora_B.weight"] = (outputs, self.rank)
        if unfit := sorted(expected.items() ^ self.factors.shapes.items()):
            raise UserError(
                f"The adapter {name} is not plain LoRA on its base model's inner linear layers: "
                f"{unfit[0][0]} does not fit. Check its base model, or merge it with peft first."
            )


def add_lora(
    model: Any, weights: TensorSource, config: AdapterConfig, seed: int, start: Lora | None
) -> TensorSource:
    """Freeze a model on the meta device, add LoRA layers to it, and return the source of all its weights.

    `weights` are the model's own. The adapter continues from `start`, which must have the layers, rank and
    scale that `config` asks for, or else is initialised from `seed`.
    """
    import peft  # takes a second to import, so only runs with LoRA do

    layers = _targeted_layers(model, config.targets)
    if start and (start.layers, start.rank) != (sorted(layers), config.rank):
        raise _cannot_continue(start)
    if start and not math.isclose(start.scale, config.scale):
        raise _cannot_continue(start)
    with on_meta_device():
        peft.inject_adapter_in_model(peft_config(model, layers, config), model, _NAME)

    def initialise(module: nn.Module) -> None:
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.reset_lora_parameters(_NAME, init_lora_weights=True)

    adapter = start or Lora.from_weights(InitialWeights(model, initialise, seed, "model."), config)
    return Overlay(adapter.in_network(), Renamed(weights, _wrapped_names(weights.shapes, set(layers))))


def peft_config(model: Any, layers: list[str], config: AdapterConfig, **more: Any) -> Any:
    """Return the `peft.LoraConfig` that adapts the named `layers`. `more` sets its other fields."""
    import peft

    return peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or config.rank,
        lora_dropout=config.dropout,
        target_modules=layers,
        fan_in_fan_out=_is_transposed(model, layers[0]),
        **more,
    )


def without_lora(weights: TensorSource) -> TensorSource:
    """Return an adapted network's weights without the LoRA factors, under their names without peft."""
    names = [name for name in weights.shapes if not _FACTOR_IN_NETWORK.fullmatch(name)]
    return Renamed(weights, {name.replace(".base_layer.", "."): name for name in names})


class FoldedWeights:
    """A `TensorSource` of `weights` with `lora` added in, in fp32 and only for the rows that are read."""

    def __init__(self, weights: TensorSource, lora: Lora, model: Any) -> None:
        self._weights, self._lora, self._model = weights, lora, model
        self._layers = {f"model.{layer}.weight": layer for layer in lora.layers}
        self.shapes = weights.shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        values = self._weights.read(name, start, stop)
        if name not in self._layers:
            return values
        update = read_by_rows(self.shapes[name], start, stop, partial(self._update_rows, self._layers[name]))
        return values.float() + update

    def _update_rows(self, layer: str, first: int, end: int) -> Tensor:
        down, up = (read_whole(self._lora.factors, f"{layer}.lora_{side}.weight").float() for side in "AB")
        left, right = (down.T, up.T) if _is_transposed(self._model, layer) else (up, down)
        return self._lora.scale * left[first:end] @ right


def _is_transposed(model: Any, layer: str) -> bool:
    """Return whether the layer stores its weight as [inputs, outputs], as GPT-2's do."""
    module = model.get_submodule(layer)
    return isinstance(getattr(module, "base_layer", module), Conv1D)


def _linear_layers(model: Any) -> dict[str, Any]:
    """Return the linear layers by name, except the LM head, which the fused loss reads as one matrix."""
    head = model.get_output_embeddings()
    inner = ((name, module) for name, module in model.named_modules() if module is not head)
    return {name: module for name, module in inner if isinstance(module, nn.Linear | Conv1D)}


def _targeted_layers(model: Any, targets: Collection[str]) -> list[str]:
    """Return the names of the layers to adapt. Without `targets`: the model type's usual ones, or all."""
    layers = list(_linear_layers(model))
    if not targets:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as usual

        ends = model_type_of(model.config).lora_targets or usual.get(model.config.model_type, [])
        return _ending_in(layers, ends) or layers
    for target in targets:
        if target != ALL_LINEAR and not _ending_in(layers, [target]):
            hint = did_you_mean(target, {ALL_LINEAR, *_last_parts(layers)})
            raise UserError(f"model.adapter.targets: the model has no inner linear layer '{target}'. {hint}")
    return layers if ALL_LINEAR in targets else _ending_in(layers, targets)


def _ending_in(layers: list[str], ends: Collection[str]) -> list[str]:
    return [layer for layer in layers if any(f".{layer}".endswith(f".{end}") for end in ends)]


def _last_parts(layers: list[str]) -> list[str]:
    return sorted({layer.rpartition(".")[2] for layer in layers})


def _wrapped_names(names: Collection[str], layers: Collection[str]) -> dict[str, str]:
    """From each weight's name once peft has wrapped the layers, to its name before."""
    wrapped = {}
    for name in names:
        owner, _, attribute = name.rpartition(".")
        wrapped[f"{owner}.base_layer.{attribute}" if owner.removeprefix("model.") in layers else name] = name
    return wrapped


def _cannot_continue(start: Lora) -> UserError:
    settings = f"rank: {start.rank}, alpha: {start.scale * start.rank:.10g}"
    return UserError(
        "model.name is a LoRA adapter with other settings than model.adapter. To continue it, set "
        f"model.adapter={{{settings}, targets: [{', '.join(_last_parts(start.layers))}]}}. "
        "For a new adapter on top of it, start from an export made with --merge."
    )
