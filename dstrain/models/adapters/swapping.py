"""Swap adapters on a loaded model without reloading it, for inference."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.errors import UserError
from dstrain.models.adapters.bottleneck import Bottleneck, Bottlenecks, new_bottlenecks
from dstrain.models.adapters.expert_lora import plus_product
from dstrain.models.adapters.files import Adapter
from dstrain.models.adapters.lora import Lora
from dstrain.models.adapters.substitution import Change, substitute
from dstrain.models.adapters.targets import BARE, is_transposed, weight_of
from dstrain.models.adapters.token_rows import token_tables, with_rows
from dstrain.storage.tensors import TensorSource, read_whole, strip_prefix


class AdapterSlot:
    """Applies one adapter at a time to a transformers model, through forward hooks.

    Nothing is folded into the model's weights, so removing an adapter leaves no rounding error behind.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._undo = ExitStack()

    def put(self, adapter: Adapter) -> None:
        """Remove the current adapter, if there is one, and apply `adapter`."""
        self._undo.close()
        if isinstance(adapter, Lora):
            self._put_lora(adapter)
        else:
            self._put_bottlenecks(adapter)

    def _put_lora(self, lora: Lora) -> None:
        model, own = self._model, self._model.state_dict()
        for name in lora.wholes.shapes:
            if name not in own or not torch.equal(self._read(lora.wholes, name), own[name].to(model.dtype)):
                raise UserError(f"An adapter holds its own {name}, so it cannot share its base with others.")
        changes: dict[Any, dict[str, Change]] = defaultdict(dict)
        for layer in lora.layers:
            down, up = (self._read(lora.factors, f"{layer}.lora_{side}.weight") for side in "AB")
            if layer.endswith(BARE):
                owner, _, name = weight_of(layer).rpartition(".")
                add = partial(plus_product, lora.scale, is_transposed(model, layer))
                changes[model.get_submodule(owner)][name] = add, partial(tuple, (down, up))
            else:
                self._hook(layer, partial(_plus_update, down, up, lora.scale))
        for table, rows in lora.rows.items():
            ids = torch.tensor(list(rows), device=model.device)
            values = torch.stack(list(rows.values())).to(model.device, model.dtype)
            for module in token_tables(model)[table]:
                changes[module]["weight"] = with_rows, partial(tuple, (ids, values))
        for module, changed in changes.items():
            substitute(module, changed)
            self._undo.callback(delattr, module, "forward")

    def _put_bottlenecks(self, adapter: Bottlenecks) -> None:
        for layer, bottleneck in new_bottlenecks(self._model, adapter.config).items():
            values = strip_prefix(f"{layer}.bottleneck.", adapter.tensors)
            state = {name: self._read(values, name) for name in values.shapes}
            bottleneck.load_state_dict(state, assign=True)
            self._hook(layer, partial(_through, bottleneck.requires_grad_(False)))
        for name, norm in self._model.named_parameters():
            if name in adapter.tensors.shapes:
                self._undo.callback(setattr, norm, "data", norm.data)
                norm.data = self._read(adapter.tensors, name)

    def _hook(self, layer: str, hook: Any) -> None:
        self._undo.enter_context(self._model.get_submodule(layer).register_forward_hook(hook))

    def _read(self, source: TensorSource, name: str) -> Tensor:
        return read_whole(source, name).to(self._model.device, self._model.dtype, copy=True)


def _plus_update(down: Tensor, up: Tensor, scale: float, layer: Any, inputs: Any, output: Tensor) -> Tensor:
    return output.add(F.linear(F.linear(inputs[0], down), up), alpha=scale)


def _through(bottleneck: Bottleneck, layer: Any, inputs: Any, output: Tensor) -> Tensor:
    return bottleneck(output)
