"""Read and write an adapter's folder in peft's format. It names the base model, but holds none of it.

peft has no bottleneck adapters. Their folders have the same files, with dstrain's settings in the config.
"""

import math
from pathlib import Path
from typing import Any

import torch

from dstrain.config.adapter import AdapterConfig
from dstrain.errors import UserError
from dstrain.models.adapters.bottleneck import Bottlenecks
from dstrain.models.adapters.lora import Lora, peft_config
from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.export_format import exporting, write_tensors
from dstrain.models.hf.export_info import ExportInfo
from dstrain.models.hf.hub import ADAPTER_CONFIG, ModelName, is_adapter, read_adapter_config
from dstrain.models.hf.weight_files import WeightFiles
from dstrain.storage import atomic
from dstrain.storage.tensors import Renamed, TensorSource

Adapter = Lora | Bottlenecks

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
_TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}

_VARIANTS = ("alora_invocation_tokens", "alpha_pattern", "layer_replication", "rank_pattern", "use_dora")
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def saved_adapter(folder: Path, name: str) -> Adapter | None:
    """Open the adapter in `folder`, or return None if it holds none. `name` is for messages.

    It refuses peft's variants that are not plain LoRA, such as DoRA.
    """
    if not is_adapter(folder):
        return None
    config = read_adapter_config(folder)
    if "bottleneck" in config:
        settings = AdapterConfig.parse(config["bottleneck"], f"{folder / ADAPTER_CONFIG}: bottleneck")
        return Bottlenecks(_weight_files(folder, name), settings)
    if setting := _unsupported_setting(config):
        raise UserError(
            f"The adapter {name} has {setting}={config.get(setting)}, and dstrain reads only plain LoRA. "
            "Merge it into its base model with peft first."
        )
    rank = config["r"]
    scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    files = _weight_files(folder, name)
    return Lora(Renamed(files, {key.removeprefix(_PREFIX): key for key in files.shapes}), rank, scale)


def _weight_files(folder: Path, name: str) -> WeightFiles:
    paths = [folder / file for file in _WEIGHTS if (folder / file).is_file()]
    if not paths:
        raise UserError(f"The adapter {name} has no {_WEIGHTS[0]}. Download or copy it again.")
    return WeightFiles(paths[:1])


def _unsupported_setting(config: dict[str, Any]) -> str | None:
    plain = {
        "peft_type": config.get("peft_type") == "LORA",
        "r": isinstance(config.get("r"), int) and config["r"] > 0,
        "lora_alpha": isinstance(config.get("lora_alpha"), int | float),
        "init_lora_weights": config.get("init_lora_weights", True) in _STARTS_THAT_KEEP_THE_BASE,
        **{setting: not config.get(setting) for setting in _VARIANTS},
    }
    return next((setting for setting, is_plain in plain.items() if not is_plain), None)


def write_adapter(
    folder: Path,
    architecture: Architecture,
    model: Any,
    weights: TensorSource,
    config: AdapterConfig,
    base: ModelName,
    info: ExportInfo,
    dtype: torch.dtype,
) -> None:
    """Export a network's adapter, with the tokenizer and dstrain's own files, to the new `folder`.

    Args:
        folder: The folder to create.
        architecture: Gives the tokenizer and the family.
        model: The transformers model, which may be on the meta device.
        weights: The weights of its network, including the adapter's.
        config: The adapter's settings.
        base: The base model that the folder will name.
        info: What to write to `dstrain.json`.
        dtype: The dtype to store the tensors in.
    """
    with exporting(folder, architecture.family, weights, info, dtype):
        if config.kind == "lora":
            lora = Lora.from_weights(weights, config)
            tensors = _describe_lora(folder, architecture, model, lora, config, base)
        else:
            tensors = Bottlenecks.from_weights(weights, model, config).tensors
            own = config.model_dump(include={"kind", "reduction", "train_norms"})
            settings = {"base_model_name_or_path": base.name, "revision": base.revision, "bottleneck": own}
            atomic.write_json(folder / ADAPTER_CONFIG, settings)
        architecture.tokenizer.save(folder)
        write_tensors(folder / _WEIGHTS[0], tensors, list(tensors.shapes), dtype)


def _describe_lora(
    folder: Path, architecture: Architecture, model: Any, lora: Lora, config: AdapterConfig, base: ModelName
) -> TensorSource:
    """Write peft's config, and return the factors under the names that peft's file gives them."""
    settings = peft_config(
        model,
        lora.layers,
        config,
        base_model_name_or_path=base.name,
        revision=base.revision,
        task_type=_TASKS.get(architecture.family),
        inference_mode=True,
    )
    # peft has no task for masked LMs. This tells it which class to load.
    model_class = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    settings.save_pretrained(folder, auto_mapping_dict=None if settings.task_type else model_class)
    return Renamed(lora.factors, {_PREFIX + name: name for name in lora.factors.shapes})
