"""The text model inside a multimodal checkpoint, as a causal LM of its own: its config and its weights."""

import copy
import re
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from dstrain.models.hf.conversion import to_model_layout
from dstrain.models.meta_device import on_meta_device
from dstrain.models.vocabulary import GrownWeights
from dstrain.storage.tensors import Renamed, TensorSource, sample_of

_SAME_ON_TEXT = {
    "emu3_text_model": "llama",
    "mllama_text_model": "llama",
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
"""Text models that no auto class loads alone, and the types that compute the same on text.

There, Qwen's rotary positions in three axes are ordinary ones, and Llama 3.2 skips its cross-attention.
"""
_IGNORED_BY_WHOLE: dict[str, dict[str, Any]] = {
    "cohere2_vision": {"logit_scale": 1.0},
    "gemma3": {"final_logit_softcapping": None},
}
"""Settings of the text model that the whole model's head does not apply, with their neutral values."""

_AUTO_CLASSES = {
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMultimodalLM": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
}
_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_USUAL_PREFIXES = {"model.language_model.": "model.", "lm_head.": "lm_head."}
_OTHER_PREFIXES = {
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "model.text_model.": "model.",
}


class Multimodal:
    """A model that reads pictures or sound with encoders of their own, which feed a causal text model."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @classmethod
    def of(cls, config: Any) -> "Multimodal | None":
        """Return the model that a transformers config describes, or None if it is of another kind."""
        text = getattr(config, "text_config", None)
        if not isinstance(text, transformers.PreTrainedConfig):
            return None
        if config.is_encoder_decoder or text.is_encoder_decoder:
            return None
        if config.model_type in _CAUSAL and hasattr(config, "vocab_size"):  # it trains whole
            return None
        if config.model_type.endswith("_assistant"):  # it drafts tokens from another model's states
            return None
        has_class = any(config.model_type in names for names in (_CAUSAL, *_AUTO_CLASSES.values()))
        is_causal = _SAME_ON_TEXT.get(text.model_type, text.model_type) in _CAUSAL
        return cls(config) if has_class and is_causal else None

    @property
    def other_parts(self) -> list[str]:
        """What the model has besides its text model, such as `vision`."""
        keys = [key for key in self.config.sub_configs if getattr(self.config, key, None) is not None]
        return [key.removesuffix("_config") for key in keys if key != "text_config"]

    @property
    def auto_class(self) -> str:
        """The name of the transformers class with which one loads this checkpoint to write text."""
        kind = self.config.model_type  # Emu3's causal class does not find its weights in the whole's files
        return "AutoModelForCausalLM" if kind in _CAUSAL and kind != "emu3" else self._whole_auto_class

    @property
    def renumbers_layers(self) -> bool:
        """Whether the text model lacks some layers, so that an adapter on it does not fit the whole model."""
        return bool(_skipped_layers(self.config.text_config))

    @property
    def model_class(self) -> Any:
        """The class that `auto_class` gives."""
        return getattr(transformers, self.auto_class)._model_mapping[type(self.config)]

    def text_config(self) -> Any:
        """Return a new config of the text model alone."""
        config = copy.deepcopy(self.config.text_config)
        if config.model_type in _SAME_ON_TEXT:
            config = _plain_config(config)
        for key in ("bos_token_id", "eos_token_id", "dtype"):
            if getattr(config, key, None) is None and getattr(self.config, key, None) is not None:
                setattr(config, key, getattr(self.config, key))
        config.update(_IGNORED_BY_WHOLE.get(self.config.model_type, {}))
        config.tie_word_embeddings = any(
            getattr(each, "tie_word_embeddings", False) for each in (config, self.config)
        )
        config.architectures = [_CAUSAL[config.model_type]]
        return config

    def text_weights(self, files: TensorSource, model_name: str) -> tuple[TensorSource, bool]:
        """Return the text model's weights as its own class holds them, and whether its head is tied.

        The files decide that, since the two configs often disagree.
        """
        if self._whole is None:
            own = _with_prefixes(files, _USUAL_PREFIXES | _OTHER_PREFIXES)
            weights = to_model_layout(self._text, own, model_name).weights
        else:
            weights = _with_prefixes(to_model_layout(self._whole, files, model_name).weights, self._prefixes)
        table, head = (f"{path}.weight" for path in _vocabulary_paths(self._text))
        if self.config.model_type == "mllama":  # its embedding has rows for pictures, which its head lacks
            weights = _without_layers(weights, _skipped_layers(self.config.text_config))
            weights = GrownWeights(weights, weights.shapes.keys() & {table}, self._text.config.vocab_size)
        may_tie = self._text.config.tie_word_embeddings
        if table in weights.shapes and head in weights.shapes:
            return weights, may_tie and torch.equal(sample_of(weights, table), sample_of(weights, head))
        return weights, may_tie

    def name_when_loaded(self, name: str) -> str:
        """Return the name of one of the text model's modules or weights in what `auto_class` loads."""
        if self.model_class.config_class is type(self.config.text_config):  # it loads the text model alone
            return name
        return _renamed(name, {text: whole for whole, text in self._prefixes.items()}) or name

    @property
    def _whole_auto_class(self) -> str:
        names = (name for name, types in _AUTO_CLASSES.items() if self.config.model_type in types)
        return next(names, "AutoModelForCausalLM")

    @cached_property
    def _whole(self) -> Any | None:
        """The whole model on the meta device, or None if an encoder needs a library that is not installed."""
        try:
            return _weightless(getattr(transformers, self._whole_auto_class), self.config)
        except ImportError:
            return None

    @cached_property
    def _text(self) -> Any:
        return _weightless(transformers.AutoModelForCausalLM, self.text_config())

    @cached_property
    def _prefixes(self) -> dict[str, str]:
        """From the paths of the backbone and the head in the whole model to those in the text model."""
        if self._whole is None:
            return _USUAL_PREFIXES
        (table, head), (own_table, own_head) = map(_vocabulary_paths, (self._whole, self._text))
        backbone, own_backbone = (path.rpartition(".")[0] for path in (table, own_table))
        return {f"{head}.": f"{own_head}.", f"{backbone}.": f"{own_backbone}."}


def name_in_text_model(name: str) -> str:
    """Return the text model's name for a module or weight of a multimodal model. Others stay as they are.

    Example:
        >>> name_in_text_model("model.language_model.layers.0.mlp"), name_in_text_model("model.norm")
        ('model.layers.0.mlp', 'model.norm')
    """
    return _renamed(name, _USUAL_PREFIXES | _OTHER_PREFIXES) or name


def _plain_config(config: Any) -> Any:
    config_class = transformers.CONFIG_MAPPING[_SAME_ON_TEXT[config.model_type]]
    known = config_class().to_dict().keys() - {"model_type"} | {"head_dim"}
    values = {key: value for key, value in config.to_dict().items() if key in known}
    values["rope_parameters"] = {
        key: "default" if value == "mrope" else value
        for key, value in config.rope_parameters.items()
        if not key.startswith("mrope_")
    }
    values["num_hidden_layers"] -= len(_skipped_layers(config))
    if "norm_topk_prob" in known:  # Qwen3-VL always does so
        values["norm_topk_prob"] = True
    return config_class.from_dict(values)


def _skipped_layers(config: Any) -> set[int]:
    listed = getattr(config, "cross_attention_layers", ())
    return {layer for layer in listed if layer < config.num_hidden_layers}


def _without_layers(weights: TensorSource, skipped: set[int]) -> TensorSource:
    names = {}
    for name in weights.shapes:
        if not (found := re.fullmatch(r"(model\.layers\.)(\d+)(\..+)", name)):
            names[name] = name
        elif (layer := int(found[2])) not in skipped:
            names[f"{found[1]}{layer - sum(other < layer for other in skipped)}{found[3]}"] = name
    return Renamed(weights, names)


def _weightless(auto_class: Any, config: Any) -> Any:
    with on_meta_device():
        return auto_class.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False)


def _vocabulary_paths(model: Any) -> tuple[str, str]:
    paths = {module: path for path, module in model.named_modules()}
    return paths[model.get_input_embeddings()], paths.get(model.get_output_embeddings(), "lm_head")


def _renamed(name: str, prefixes: dict[str, str]) -> str | None:
    found = next((old for old in prefixes if f"{name}.".startswith(old)), None)
    return found and (prefixes[found] + f"{name}.".removeprefix(found)).removesuffix(".")


def _with_prefixes(source: TensorSource, prefixes: dict[str, str]) -> TensorSource:
    return Renamed(source, {new: name for name in source.shapes if (new := _renamed(name, prefixes))})
