"""Read and write an adapter's folder in peft's format. It names the base model, but holds none of it.

peft has no bottleneck adapters. Their folders have the same files, with dstrain's settings in the config.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dstrain.config.adapter import AdapterConfig
from dstrain.errors import UserError
from dstrain.models.adapters.bottleneck import Bottlenecks
from dstrain.models.adapters.lora import Lora, peft_config
from dstrain.models.adapters.peft_format import from_peft, to_peft
from dstrain.models.adapters.targets import BARE
from dstrain.models.hf.architecture import Architecture, load_architecture
from dstrain.models.hf.export_format import exporting, write_tensors
from dstrain.models.hf.export_info import ExportInfo
from dstrain.models.hf.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelName, is_adapter, read_adapter_config
from dstrain.models.hf.multimodal import name_in_text_model
from dstrain.models.hf.weight_files import WeightFiles
from dstrain.storage import atomic
from dstrain.storage.tensors import Renamed, TensorSource

Adapter = Lora | Bottlenecks

_PREFIX = "base_model.model."
_TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}

_SETTINGS_WITH_PATHS = ("target_parameters", "trainable_token_indices", "rank_pattern", "alpha_pattern")

_VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_dora")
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
    files = _weight_files(folder, name)
    tensors = Renamed(files, {key.removeprefix(_PREFIX): key for key in files.shapes})
    return from_peft(*_renamed(tensors, config, name_in_text_model), name)


def _renamed(
    tensors: TensorSource, settings: dict[str, Any], rename: Callable[[str], str]
) -> tuple[TensorSource, dict[str, Any]]:
    """Rename the modules in an adapter's tensors and in peft's settings."""
    settings = dict(settings)
    for key in _SETTINGS_WITH_PATHS:
        if isinstance(paths := settings.get(key), dict):
            settings[key] = {rename(path): value for path, value in paths.items()}
        elif isinstance(paths, list):
            settings[key] = [rename(path) if isinstance(path, str) else path for path in paths]
    return Renamed(tensors, {rename(name): name for name in tensors.shapes}), settings


def _weight_files(folder: Path, name: str) -> WeightFiles:
    paths = [folder / file for file in ADAPTER_WEIGHTS if (folder / file).is_file()]
    if not paths:
        raise UserError(f"The adapter {name} has no {ADAPTER_WEIGHTS[0]}. Download or copy it again.")
    return WeightFiles(paths[:1])


def _unsupported_setting(config: dict[str, Any]) -> str | None:
    plain = {
        "peft_type": config.get("peft_type") == "LORA",
        "r": isinstance(config.get("r"), int) and config["r"] > 0,
        "lora_alpha": isinstance(config.get("lora_alpha"), int | float),
        "rank_pattern": _holds_only(config.get("rank_pattern"), int),
        "alpha_pattern": _holds_only(config.get("alpha_pattern"), int | float),
        "init_lora_weights": config.get("init_lora_weights", True) in _STARTS_THAT_KEEP_THE_BASE,
        **{setting: not config.get(setting) for setting in _VARIANTS},
    }
    return next((setting for setting, is_plain in plain.items() if not is_plain), None)


def _holds_only(patterns: Any, kind: Any) -> bool:
    values = patterns.values() if isinstance(patterns, dict) else [None] * bool(patterns)
    return all(isinstance(value, kind) and value > 0 for value in values)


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
        write_tensors(folder / ADAPTER_WEIGHTS[0], tensors, list(tensors.shapes), dtype)


def _describe_lora(
    folder: Path, architecture: Architecture, model: Any, lora: Lora, config: AdapterConfig, base: ModelName
) -> TensorSource:
    """Write peft's config, and return the adapter's tensors under the names that peft's file gives them."""
    tensors, adapted = to_peft(lora)
    linear = [layer for layer in lora.layers if not layer.endswith(BARE)]
    task, model_class = _TASKS.get(architecture.family), type(model)
    rename: Callable[[str], str] = str
    if whole := load_architecture(*base).multimodal:  # peft adapts the whole, and dstrain its text model
        task = task if whole.auto_class == "AutoModelForCausalLM" else None
        model_class, rename = whole.model_class, whole.name_when_loaded
    tensors, adapted = _renamed(tensors, adapted, rename)
    settings = peft_config(
        model,
        linear,
        config,
        **adapted,
        base_model_name_or_path=base.name,
        revision=base.revision,
        task_type=task,
        inference_mode=True,
    )
    settings.target_modules = set(map(rename, linear))
    # peft has no task for masked LMs or multimodal models. This tells it which class to load.
    mapping = {"base_model_class": model_class.__name__, "parent_library": model_class.__module__}
    settings.save_pretrained(folder, auto_mapping_dict=None if task else mapping)
    return Renamed(tensors, {_PREFIX + name: name for name in tensors.shapes})
