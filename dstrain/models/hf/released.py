"""Released diffusion checkpoints (LLaDA, Dream, SDAR and dllm's) as stock configs, without their code.

The stock config records under `diffusion` what that code would do: see `DiffusionInfo`.
"""

import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers.models.auto import modeling_auto

from dstrain.errors import UserError
from dstrain.models.hf import llada
from dstrain.models.hf.export_info import EXPORT_INFO, DiffusionInfo
from dstrain.models.hf.hub import read_json
from dstrain.models.hf.tokenizer_files import TokenizerFiles
from dstrain.models.hf.warning import warn_once

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    """A model's name as it was given, its local folder, and the values in its config.json."""

    name: str
    folder: Path
    values: dict[str, Any]

    def hint(self, pattern: str) -> str | None:
        """Find `pattern` in the model's name, or else in `_name_or_path`, or else in the folders above."""
        places = (self.folder.absolute(), self.values.get("_name_or_path"), Path(self.name).name)
        return next(reversed(re.findall(pattern, " ".join(map(str, places)).lower())), None)


class KnownToken(NamedTuple):
    """A special token's text, and its id in the released vocabulary, for a tokenizer that lacks the text."""

    text: str
    id: int | None = None

    def id_in(self, tokenizer: TokenizerFiles) -> int | None:
        return tokenizer.added_ids.get(self.text, self.id)


_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


@dataclass(frozen=True)
class Release:
    """How the checkpoints of one `model_type` map onto a stock class."""

    stock_type: str
    mask: KnownToken
    end_of_turn: KnownToken | None = None
    end_text: str | None = None
    shift: bool = False
    default_block_size: Callable[[Checkpoint], int | None] = lambda checkpoint: None
    """The block size of a checkpoint whose config has no `block_size`. None is full attention."""
    required_keys: tuple[str, ...] = _SIZES
    variant: Mapping[str, Any] = field(default_factory=dict)
    """The only values of these keys that fit the stock class. False also stands for null and 0."""
    translate: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda values: {}
    """Gives the stock settings that the config has under other names."""


def _sdar_block_size(checkpoint: Checkpoint) -> int:
    """SDAR's chat models have blocks of 4, but for those with a name such as SDAR-4B-Chat-b16."""
    return int(checkpoint.hint(r"chat-b(\d+)") or 4)


def _a2d_block_size(checkpoint: Checkpoint) -> int | None:
    """dllm records the objective only in a model's name, or in the path of a run's output."""
    objective = checkpoint.hint("bd3lm|mdlm")
    if objective is None:
        warn_once(
            log,
            f"{checkpoint.name} does not say whether it was trained in blocks, so it gets full attention. "
            'To state it, add "block_size" to its config.json: the size for bd3lm, or null for mdlm.',
        )
    return 32 if objective == "bd3lm" else None


def _a2d(stock_type: str, end_of_turn: KnownToken, mask_id: int | None = None) -> Release:
    mask = KnownToken("<|mask|>", mask_id)
    return Release(stock_type, mask, end_of_turn, default_block_size=_a2d_block_size)


_IM_END = KnownToken("<|im_end|>", 151645)

RELEASES = {
    "llada": Release(
        "llama",
        KnownToken("<|mdm_mask|>", 126336),
        KnownToken("<|eot_id|>", 126348),
        required_keys=llada.REQUIRED_KEYS,
        variant=llada.LLAMA_VARIANT,
        translate=llada.llama_settings,
    ),
    # A later Dream with blocks has the same model_type, but other layers and no shift.
    "Dream": Release(
        "qwen2", KnownToken("<|mask|>", 151666), _IM_END, shift=True, variant={"block_size": False}
    ),
    "sdar": Release(
        "qwen3",
        KnownToken("<|MASK|>", 151669),
        _IM_END,
        default_block_size=_sdar_block_size,
        variant={"use_sliding_window": False},
    ),
    "a2d-llama": _a2d("llama", KnownToken("<|eot_id|>")),
    "a2d-qwen2": _a2d("qwen2", _IM_END),
    "a2d-qwen3": _a2d("qwen3", _IM_END, mask_id=151669),
}
_MODERNBERT_CHAT = Release("modernbert", KnownToken("[MASK]", 50284), end_text="[/Answer]")
_MIXTURES_OF_EXPERTS = ("lladamoe", "llada2_moe", "llada21_moe", "sdar_moe")

_ALSO_STOCK_KEYS = {"rope_theta", "rope_scaling", "torch_dtype", "head_dim", "quantization_config"}
_WINDOW_KEYS = {"use_sliding_window", "sliding_window", "layer_types"}


def released_config(name: str, folder: Path) -> Any | None:
    """Return the stock config for a released diffusion checkpoint, or None if the model is not one."""
    checkpoint = Checkpoint(name, folder, read_json(folder / "config.json"))
    values, tokenizer = checkpoint.values, TokenizerFiles(folder)
    model_type = values.get("model_type", "")
    if model_type in _MIXTURES_OF_EXPERTS:
        raise _misfit(checkpoint, "model_type", "Use a dense model, not a mixture of experts.")
    if release := RELEASES.get(model_type):
        _check_fit(checkpoint, release)
        config = _stock_config(values, release)
    elif _is_modernbert_chat(checkpoint, tokenizer):
        release, config = _MODERNBERT_CHAT, transformers.ModernBertConfig.from_dict(dict(values))
    else:
        return None
    config.name_or_path = folder
    config.diffusion = values.get("diffusion") or _diffusion_info(checkpoint, release, config, tokenizer)
    return config


def _is_modernbert_chat(checkpoint: Checkpoint, tokenizer: TokenizerFiles) -> bool:
    """Only its chat template sets it apart. An export inherits that, but records its own method."""
    return (
        checkpoint.values.get("model_type") == "modernbert"
        and not (checkpoint.folder / EXPORT_INFO).is_file()
        and str(_MODERNBERT_CHAT.end_text) in tokenizer.chat_template
    )


def _check_fit(checkpoint: Checkpoint, release: Release) -> None:
    values = checkpoint.values
    if values.get("num_experts"):  # LLaDA-MoE has the dense model's model_type
        raise _misfit(checkpoint, "num_experts", "Use a dense model, not a mixture of experts.")
    if missing := [key for key in release.required_keys if values.get(key) is None]:
        raise UserError(
            f"The config.json of {checkpoint.name} lacks {missing[0]}, which a {values['model_type']} model "
            "must have. Add it, or download the model again."
        )
    for key, wanted in release.variant.items():
        if key in values and (values[key] or False) != wanted:
            advice = f"Use a model with {key} {json.dumps(wanted) if wanted else 'off'}."
            raise _misfit(checkpoint, key, advice)


def _misfit(checkpoint: Checkpoint, key: str, advice: str) -> UserError:
    return UserError(
        f"{checkpoint.name} has {key}: {json.dumps(checkpoint.values[key])} in its config.json. That variant "
        f"needs the model's own code, which dstrain never runs. {advice}"
    )


def _stock_config(values: Mapping[str, Any], release: Release) -> Any:
    """Keep the keys that the stock class knows. Sliding windows go, as the models' code ignores them."""
    config_class = transformers.CONFIG_MAPPING[release.stock_type]
    kept = (config_class().to_dict().keys() | _ALSO_STOCK_KEYS) - _WINDOW_KEYS - {"model_type"}
    settings = {key: value for key, value in values.items() if key in kept} | release.translate(values)
    model_class = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[release.stock_type]
    return config_class.from_dict(settings | {"architectures": [model_class]})


def _diffusion_info(
    checkpoint: Checkpoint, release: Release, config: Any, tokenizer: TokenizerFiles
) -> dict[str, Any]:
    block_size = _block_size(checkpoint, release)
    return DiffusionInfo(
        objective="block" if block_size else "canvas",
        mask_token_id=_mask_id(checkpoint, release, config, tokenizer),
        shift=release.shift,
        block_size=block_size,
        end_token_ids=_end_ids(release, config, tokenizer),
        end_text=release.end_text,
    ).model_dump()


def _block_size(checkpoint: Checkpoint, release: Release) -> int | None:
    if "block_size" not in checkpoint.values:
        return release.default_block_size(checkpoint)
    size = checkpoint.values["block_size"]
    if size is not None and not (type(size) is int and size > 0):
        raise UserError(
            f"{checkpoint.name} has block_size: {json.dumps(size)} in its config.json. "
            "Make it a positive integer, or null for full attention."
        )
    return size


def _mask_id(checkpoint: Checkpoint, release: Release, config: Any, tokenizer: TokenizerFiles) -> int:
    stated = checkpoint.values.get("mask_token_id")
    candidates = (stated, tokenizer.special_id("mask_token"), release.mask.id_in(tokenizer))
    mask_id = next((token for token in candidates if token is not None), None)
    if not (type(mask_id) is int and 0 <= mask_id < config.vocab_size):
        raise UserError(
            f"{checkpoint.name} names no mask token among its {config.vocab_size:,} embeddings. "
            "Set mask_token_id in its config.json."
        )
    return mask_id


def _end_ids(release: Release, config: Any, tokenizer: TokenizerFiles) -> list[int]:
    """Return the tokens that end a response, starting with the one that training padded responses with."""
    eos = tokenizer.special_id("eos_token")
    padding = tokenizer.special_id("pad_token") if eos is None else eos  # as dllm does for ModernBERT
    configured = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    ids = [padding, *configured, release.end_of_turn.id_in(tokenizer) if release.end_of_turn else None]
    return [token for token in dict.fromkeys(ids) if token is not None and token < config.vocab_size]
