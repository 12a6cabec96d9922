"""Fill in the settings of `diffusion` that depend on the model, and refuse those that contradict it."""

from collections.abc import Collection
from typing import Any

from dstrain.errors import UserError
from dstrain.methods.diffusion.settings import DiffusionDecoding, DiffusionSettings
from dstrain.methods.masked.settings import Decoding
from dstrain.models.autoregressive import AutoregressiveNetwork
from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.export_info import DiffusionInfo
from dstrain.models.hf.model_types import model_type_of

CANVAS = 64
_WITH_END_TOKENS = {"weighting": "1/t", "length_weight": 0.0}
_FOR_A_LENGTH_HEAD = {"schedule", "length_beams"}
_FOR_THE_SAMPLER = DiffusionDecoding.model_fields.keys() - Decoding.model_fields.keys()
_STATE_KEYS = (
    "state_size",
    "conv_kernel",
    "conv_L_cache",
    "lru_width",
    "linear_conv_kernel_dim",
    "mamba_d_state",
)
"""A config with one of these describes recurrent or convolutional layers."""


def with_defaults(settings: DiffusionSettings, architecture: Architecture) -> DiffusionSettings:
    """Return the settings with every default that depends on the model written out, but the mask token."""
    causal, trained = architecture.family == "causal", architecture.diffusion
    if causal:
        _check_attends_both_ways(architecture)
    given = settings.model_fields_set
    settings = settings.model_copy(update=_blocks_and_canvas(settings, causal, trained))
    usual = {"shift": trained.shift if trained else causal, "stratified": settings.writes_end_tokens}
    values: dict[str, Any] = {key: value for key, value in usual.items() if getattr(settings, key) is None}
    if settings.writes_end_tokens:
        values |= {key: value for key, value in _WITH_END_TOKENS.items() if key not in given}
        if "steps" not in settings.decoding.model_fields_set:
            values["decoding"] = settings.decoding.model_copy(update={"steps": None})
    settings = settings.model_copy(update=values)
    _check_training(settings, architecture)
    changed = settings.decoding.model_dump(exclude_defaults=True)
    check_decoding(settings.decoding, changed, settings, architecture)
    return settings


def _blocks_and_canvas(
    settings: DiffusionSettings, causal: bool, trained: DiffusionInfo | None
) -> dict[str, int | None]:
    """A canvas or block model stays one, unless a length head is asked for. Null blocks must be given."""
    block_size, canvas, given = settings.block_size, settings.canvas, settings.model_fields_set
    wants_head = "length_weight" in given and settings.length_weight
    stays = False
    if trained and trained.objective != "length_head" and not wants_head:
        stays, block_size = True, block_size if "block_size" in given else trained.block_size
        if bool(block_size) == bool(trained.block_size):
            canvas = canvas or trained.canvas
    if (causal or stays) and not block_size:
        canvas = canvas or CANVAS
    return {"block_size": block_size, "canvas": canvas}


def _check_attends_both_ways(architecture: Architecture) -> None:
    name, config = architecture.name, architecture.config
    if not (obstacle := AutoregressiveNetwork.obstacle(architecture)):
        return
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds - {"chunked_attention"} or any(hasattr(config, key) for key in _STATE_KEYS):
        cause = "has recurrent or convolutional layers, which cannot attend in both directions"
    elif model_type_of(config).family == "causal":
        cause = f"is packed only under other configs, since here {obstacle}"
    else:
        cause = "is not among the types whose attention dstrain can open in both directions"
    raise UserError(
        f"{name} cannot become a diffusion model: {config.model_type} {cause}. "
        "Use method.name=sft, or a type that is packed, such as llama, qwen3 or mixtral."
    )


def _check_training(settings: DiffusionSettings, architecture: Architecture) -> None:
    name, trained, causal = architecture.name, architecture.diffusion, architecture.family == "causal"
    if settings.shift and not causal:
        raise UserError(f"method.shift is for causal models. {name} predicts each token at its own position.")
    if trained and settings.shift != trained.shift:
        raise UserError(
            f"{name} was trained with method.shift={str(trained.shift).lower()}. Leave that as it is."
        )
    if settings.anneal_steps and not causal:
        raise UserError(f"method.anneal_steps opens a causal mask, and {name} has none. Remove the setting.")
    if settings.anneal_steps and settings.block_size:
        raise UserError("method.anneal_steps ends in full attention, so it cannot go with method.block_size.")
    if settings.block_size and not model_type_of(architecture.config).replaceable_attention:
        raise UserError(f"method.block_size needs an attention that {name} lacks. Set method.canvas instead.")
    if settings.writes_end_tokens and settings.length_weight:
        raise UserError(
            "With a canvas or blocks, as a causal model always has, end tokens take the place of the length "
            "head. Remove method.length_weight."
        )
    usual_timesteps = DiffusionSettings.model_fields["timesteps"].default
    if settings.writes_end_tokens and settings.weighting == "1/t" and settings.timesteps != usual_timesteps:
        raise UserError("With the 1/t weighting, time is continuous. Remove method.timesteps.")
    if not settings.writes_end_tokens and settings.chat_template != "auto":
        raise UserError("method.chat_template needs method.canvas or method.block_size. Set one of them.")


def check_decoding(
    decoding: DiffusionDecoding,
    given: Collection[str],
    settings: DiffusionSettings,
    architecture: Architecture,
) -> None:
    """Refuse settings with which the model cannot write responses. `given` names those that the user set."""
    if settings.writes_end_tokens:
        check_sampler(decoding, given, settings, architecture)
    elif foreign := sorted(_FOR_THE_SAMPLER.intersection(given)):
        raise UserError(
            f"The decoding option '{foreign[0]}' is for canvas and block models, and {architecture.name} "
            "decodes at a predicted or given length. Remove it, or train with method.canvas."
        )
    elif decoding.steps is None:
        raise UserError("A model that decodes at a predicted or given length needs a number of steps.")


def check_sampler(
    decoding: DiffusionDecoding,
    given: Collection[str],
    settings: DiffusionSettings,
    architecture: Architecture,
) -> None:
    """Refuse settings that the sampler has no use for, or cannot apply to this model."""
    name, config, cache = architecture.name, architecture.config, decoding.kv_cache
    if foreign := sorted(_FOR_A_LENGTH_HEAD.intersection(given)):
        raise UserError(f"The decoding option '{foreign[0]}' is for answering with a length head. Remove it.")
    if decoding.max_new_tokens and (decoding.length or decoding.gold_length):
        raise UserError("Give either an exact length or max_new_tokens, not both.")
    for key, narrows in (("top_p", decoding.top_p < 1), ("top_k", decoding.top_k > 0)):
        if key in given and narrows and not decoding.temperature:
            raise UserError(f"The decoding option '{key}' narrows random samples. Give a temperature too.")
    if cache == "block" and not settings.block_size:
        raise UserError(
            f"The block cache is for block models, and {name} attends in full. Use prefix or dual."
        )
    if cache in ("prefix", "dual"):
        if settings.block_size:
            raise UserError(
                f"The {cache} cache is for full attention. {name} has blocks: use the exact block cache."
            )
        if getattr(config, "token_dropout", False) or not model_type_of(config).replaceable_attention:
            raise UserError(f"The {cache} cache does not work with {config.model_type} models. Leave it out.")
    size = decoding.block_size or settings.block_size
    blocks = -(-(decoding.length or most_new_tokens(decoding, settings.block_size)) // size) if size else 1
    if decoding.steps and decoding.steps < blocks and not decoding.gold_length:
        raise UserError(
            f"There are {decoding.steps} steps for {blocks} blocks of {size} tokens, and each needs one. "
            "Raise the steps, or lower max_new_tokens."
        )


def most_new_tokens(decoding: DiffusionDecoding, model_block_size: int | None) -> int:
    """Return `max_new_tokens` or its default. Under full attention every pass pays for all of them."""
    return decoding.max_new_tokens or (256 if model_block_size else 128)
