"""Make a model a diffusion model before its weights load: its mask token, its layout and its config.

The config and the tokenizer are changed in place. They are what a run saves, and what its export holds.
"""

from dataclasses import replace
from typing import Any

from dstrain.errors import UserError
from dstrain.methods.diffusion.canvas import CanvasLayout, DiffusionChat
from dstrain.methods.diffusion.defaults import with_defaults
from dstrain.methods.diffusion.layout import DiffusionLayout
from dstrain.methods.diffusion.settings import DiffusionSettings
from dstrain.methods.masked.layout import Markers
from dstrain.methods.sft.layout import CausalLayout
from dstrain.methods.sft.templates import adopt, choose_template, with_variables
from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.export_info import DiffusionInfo

NEW_MASK = "<|mask|>"


def convert(
    settings: DiffusionSettings, architecture: Architecture
) -> tuple[DiffusionSettings, DiffusionLayout | CanvasLayout, DiffusionInfo]:
    """Return the settings with all their defaults, the token layout, and what the config now records."""
    settings, config = with_defaults(settings, architecture), architecture.config
    mask_id = _adopt_mask_token(settings.mask_token, architecture)
    name = architecture.tokenizer.stock.convert_ids_to_tokens(mask_id)
    settings = settings.model_copy(update={"mask_token": name or mask_id})
    inner = _inner_layout(settings, architecture, mask_id)
    canvas = CanvasLayout(inner, settings.canvas, settings.block_size)
    if mask_id in canvas.frame_ids:
        raise UserError(f"The mask token cannot be {name}, which frames examples. Change method.mask_token.")
    info = DiffusionInfo(
        objective="block" if settings.block_size else "canvas" if settings.canvas else "length_head",
        mask_token_id=mask_id,
        shift=bool(settings.shift),
        block_size=settings.block_size,
        canvas=settings.canvas,
        end_token_ids=list(dict.fromkeys([*canvas.end_ids, *_other_end_ids(architecture)])),
        end_text=canvas.end_text,
        prefills_reply=getattr(canvas.chat, "prefills", False),
    )
    config.diffusion = info.model_dump()
    if architecture.family == "causal":
        config.is_causal = bool(settings.block_size)  # so that transformers, too, attends in full
    if settings.block_size and getattr(config, "token_dropout", False):
        config.token_dropout = False  # it scales ESM's embeddings by the masks of later blocks too
    if isinstance(inner, DiffusionLayout) and not settings.writes_end_tokens:
        return settings, inner, info
    return settings, canvas, info


def _adopt_mask_token(wanted: int | str | None, architecture: Architecture) -> int:
    """Return the id of the token that `method.mask_token` asks for, after adding it if it is new.

    A new token takes the first spare row of the embedding or, failing that, a new row.
    """
    name, tokenizer, trained = architecture.name, architecture.tokenizer, architecture.diffusion
    if wanted is None:
        wanted = trained.mask_token_id if trained else tokenizer.stock.mask_token or NEW_MASK
    known = tokenizer.stock.get_vocab()
    if isinstance(wanted, str) and wanted not in known and wanted != NEW_MASK:
        raise UserError(
            f"method.mask_token is '{wanted}', which the tokenizer of {name} lacks. "
            "Name one of its tokens, or remove the setting to get a new one."
        )
    if isinstance(wanted, int) and wanted >= (rows := architecture.config.vocab_size):
        raise UserError(f"method.mask_token is {wanted}, but {name} has only {rows:,} tokens.")
    mask_id = wanted if isinstance(wanted, int) else known.get(wanted, len(tokenizer.stock))
    if trained and mask_id != trained.mask_token_id:
        raise UserError(
            f"{name} was trained with the mask token {trained.mask_token_id}. Remove method.mask_token."
        )
    if not trained and mask_id == getattr(architecture.config, "pad_token_id", None):
        raise UserError("The mask token cannot be the padding token, whose embedding never trains.")
    if wanted == NEW_MASK and wanted not in known:
        tokenizer.set_mask_token(NEW_MASK)
        architecture.enlarge("vocab_size", mask_id + 1)
    elif mask_id in tokenizer.special_ids and mask_id != tokenizer.stock.mask_token_id:
        # An ordinary token is not named so: that would make it special, and change how text is split.
        tokenizer.set_mask_token(tokenizer.stock.convert_ids_to_tokens(mask_id))
    return mask_id


def _inner_layout(
    settings: DiffusionSettings, architecture: Architecture, mask_id: int
) -> DiffusionLayout | CausalLayout:
    """Return `sft`'s layout for a causal model, and for a canvas or block encoder that has a template."""
    tokenizer, wanted, trained = architecture.tokenizer, settings.chat_template, architecture.diffusion
    has_template = architecture.family == "causal" or wanted != "auto" or tokenizer.stock.chat_template
    if not (has_template and settings.writes_end_tokens):
        if settings.chat_template_kwargs:
            raise UserError(f"{architecture.name} gets no chat template. Remove method.chat_template_kwargs.")
        markers = replace(Markers.of(tokenizer), mask=mask_id)
        return DiffusionLayout(tokenizer, markers, settings.separator, names_roles=settings.names_roles)
    if not (settings.separator and settings.names_roles):
        key = "names_roles" if settings.separator else "separator"
        raise UserError(f"A chat template lays out the rows of {architecture.name}. Remove method.{key}.")
    if architecture.family == "masked" and tokenizer.stock.eos_token is None:
        end = trained.end_token_ids[0] if trained and trained.end_token_ids else Markers.of(tokenizer).end
        tokenizer.stock.eos_token = tokenizer.stock.convert_ids_to_tokens(end)
    template = with_variables(choose_template(wanted, tokenizer), settings.chat_template_kwargs, tokenizer)
    end_text = trained.end_text if trained and trained.end_text and trained.end_text in template else None
    chat = DiffusionChat(tokenizer, template, end_text, prefills=bool(trained and trained.prefills_reply))
    adopt(chat, wanted)
    return CausalLayout(chat)


def _other_end_ids(architecture: Architecture) -> list[int]:
    """Return the end tokens that the model's config lists."""
    listed = getattr(architecture.config, "eos_token_id", None)
    special = architecture.tokenizer.special_ids if architecture.family == "causal" else ()
    own: list[Any] = [
        token for token in (listed if isinstance(listed, list) else [listed]) if token in special
    ]
    return own + (architecture.diffusion.end_token_ids if architecture.diffusion else [])
