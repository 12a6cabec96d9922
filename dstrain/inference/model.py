"""A model in this process, for inference."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import torch

from dstrain.config.schema import MethodConfig
from dstrain.data.example import Example
from dstrain.distributed.devices import check_device, choose_precision, usable_gpus
from dstrain.distributed.memory import keeping_freed_memory
from dstrain.errors import UserError
from dstrain.methods.base import Generation, Method, Request
from dstrain.methods.registry import UNTUNED, create_method
from dstrain.models.adapters.bottleneck import Bottlenecks
from dstrain.models.adapters.files import saved_adapter
from dstrain.models.hf.architecture import Architecture, load_architecture
from dstrain.models.hf.export_info import read_export_info
from dstrain.models.hf.weight_files import open_weights
from dstrain.models.meta_model import build_meta_model
from dstrain.models.network import Network
from dstrain.storage.tensors import DTYPES

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """A whole model in this process, with the method that it was trained by."""

    method: Method
    network: Network

    @overload
    def generate(self, prompts: str, **decoding: Any) -> str: ...
    @overload
    def generate(self, prompts: Sequence[str | Example], **decoding: Any) -> list[str]: ...
    def generate(self, prompts: str | Sequence[str | Example], **decoding: Any) -> str | list[str]:
        """A response to each prompt. Keywords such as `steps=4` replace the model's decoding settings."""
        if isinstance(prompts, str):
            return self.generate([prompts], **decoding)[0]
        examples = [Example(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
        request = Request(examples, range(len(examples)), self.method.decoding(decoding))
        return [generation.text for generation in self.answer(request)]

    @torch.no_grad()
    def answer(self, request: Request) -> list[Generation]:
        with keeping_freed_memory(self.network.device.type):
            return self.method.generate(self.network, request)


def placement(device: str | torch.device | None, precision: str) -> tuple[torch.device, torch.dtype]:
    place = torch.device(device or ("cuda" if usable_gpus() else "cpu"))
    check_device(place)
    if precision not in ("auto", "bf16", "fp32"):
        raise UserError(f"The precision is '{precision}', but it must be auto, bf16 or fp32.")
    return place, DTYPES[choose_precision(precision, place)]


def load_folder(name: str, device: torch.device, dtype: torch.dtype) -> Model:
    architecture = load_architecture(name)
    info, method = read_export_info(architecture.folder), method_of(architecture)
    files = open_weights(name)
    saved = saved_adapter(architecture.folder, name)
    if saved and info and info.base_fingerprint not in (None, files.fingerprint):
        log.warning(f"The base model of the adapter {name} no longer has the weights that it was trained on.")
    adapter = saved.config if isinstance(saved, Bottlenecks) else None  # LoRA is folded in
    meta_model = build_meta_model(
        architecture, files, method.heads, adapter=adapter, new_heads=False, prepare=method.prepare_network
    )
    if info and info.kept_ids:
        meta_model.network.vocabulary.kept = torch.tensor(info.kept_ids)
    return Model(method, meta_model.replica(device, dtype))


def method_of(architecture: Architecture) -> Method:
    """The one that trained the model, or for a model from elsewhere the usual one."""
    if info := read_export_info(architecture.folder):
        config = MethodConfig.parse(info.method)
        refuse_unasked_import(config.name, architecture.name)
        method = create_method(config, architecture, info.max_length)
    else:
        method = create_method(MethodConfig.parse(UNTUNED[architecture.family]), architecture, None)
    _ = method.layout  # reads the tokenizer now: the folder may be a temporary one
    return method


def refuse_unasked_import(method: str, model: str) -> None:
    module, is_custom, _ = method.partition(":")
    if is_custom and module not in sys.modules and not Path(model).expanduser().is_dir():
        raise UserError(
            f"{model} asks to import {module}. If you trust it, download the model to a folder first."
        )
