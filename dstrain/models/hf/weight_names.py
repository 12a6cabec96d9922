"""Match a model's parameters to the tensors in its files, so that none is left unloaded."""

import logging
import re
from typing import Any

import torch
from torch import nn

from dstrain.errors import UserError
from dstrain.models.hf.model_types import model_type_of
from dstrain.models.meta_device import parameter_aliases, set_parameter
from dstrain.storage.tensors import TensorSource, sample_of

log = logging.getLogger(__name__)

_HARMLESS_EXTRAS = r"pooler\.|seq_relationship\.|position_ids$|inv_freq$|attn\.(masked_)?bias$|\._weight$"
_DISCRIMINATOR_HEADS = ("discriminator_predictions.", "mask_predictions.")
"""The heads that detect replaced tokens: ELECTRA's and DeBERTa-v3's."""


def match_weights(model: Any, files: TensorSource, model_name: str, stored_rows: int) -> dict[str, str]:
    """Map each name of a model's parameters and saved buffers to its name in `files`, which are converted.

    `model` is on the meta device. Weights that its config ties, but that the files hold with different
    values, are untied in it. A missing parameter or a wrong shape is an error, and an unused tensor is a
    warning. The files have rows for `stored_rows` tokens, and the model may have more.
    """
    stored = {name: key for name in model.state_dict() if (key := _stored_name(name, model, files))}
    discriminator = {key for key in files.shapes if key.startswith(_DISCRIMINATOR_HEADS)}
    _report_extras(set(files.shapes) - set(stored.values()) - discriminator, model, model_name)
    for name, key in stored.items():
        shape = tuple(_tensor(model, name).shape)
        if files.shapes[key] != tuple(
            stored_rows if size == model.config.vocab_size else size for size in shape
        ):
            _check_shape(shape, files, key, model_name)

    missing = []
    for aliases in parameter_aliases(model).values():
        present = sorted(
            set(aliases) & set(stored), key=lambda name: (name in model.all_tied_weights_keys, name)
        )
        if not present:
            if aliases[0] not in computed_weights(model):
                missing.append(aliases[0])
            continue
        leader = stored[present[0]]
        for name in aliases:
            if name in present[1:] and not torch.equal(
                sample_of(files, stored[name]), sample_of(files, leader)
            ):
                set_parameter(model, name, nn.Parameter(torch.empty_like(model.get_parameter(name))))
            else:
                stored[name] = leader
    if missing:
        raise UserError(_explain_missing(missing, model.base_model_prefix, model_name, bool(discriminator)))
    if discriminator:
        log.warning(
            f"{model_name} was pretrained to detect replaced tokens, not to fill in masks. Its "
            "language-model head is poor: expect a high loss at first, and train every weight."
        )
    return stored


def computed_weights(model: Any) -> set[str]:
    """Name the parameters that transformers computes and never saves, such as Marian's sinusoids."""
    return set(model._keys_to_ignore_on_save or ())


def _tensor(model: nn.Module, name: str) -> torch.Tensor:
    owner, _, attribute = name.rpartition(".")
    return getattr(model.get_submodule(owner), attribute)


def _stored_name(name: str, model: Any, files: TensorSource) -> str | None:
    """Return the name under which the files hold a weight, or None if they lack it.

    Older files call a norm's weights gamma and beta, and some leave out the backbone's prefix.
    """
    legacy = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    on_hub = name
    for ours, stored in model_type_of(model.config).weight_names.items():
        on_hub = on_hub.replace(ours, stored)
    spellings = [name, legacy, on_hub]
    spellings += [spelling.removeprefix(f"{model.base_model_prefix}.") for spelling in spellings]
    if name.endswith("rotary_emb.inv_freq"):  # ESM's files hold it for each layer, rounded to fp16
        spellings += [key for key in files.shapes if key.endswith("rotary_embeddings.inv_freq")]
    return next((spelling for spelling in spellings if spelling in files.shapes), None)


def _check_shape(expected: tuple[int, ...], files: TensorSource, key: str, model_name: str) -> None:
    if files.shapes[key] != expected:
        raise UserError(
            f"The weights of {model_name} do not fit its config.json: "
            f"{key} has the shape {list(files.shapes[key])}, and the config needs {list(expected)}."
        )


def _explain_missing(missing: list[str], backbone: str, model_name: str, is_discriminator: bool) -> str:
    listed = _listed(missing)
    if any(name.startswith(f"{backbone}.") for name in missing):
        return f"The weights of {model_name} are not complete: they lack {listed}."
    if is_discriminator:
        return (
            f"{model_name} is a discriminator, which has no language-model head. "
            "Use its generator, such as google/electra-base-generator."
        )
    return (
        f"{model_name} has no language-model head: its weights lack {listed}. "
        "Use the pretrained model, not a classifier or an embedder made from it."
    )


def _report_extras(unused: set[str], model: Any, model_name: str) -> None:
    harmless = "|".join([_HARMLESS_EXTRAS, *(model._keys_to_ignore_on_load_unexpected or ())])
    if extras := sorted(name for name in unused if not re.search(harmless, name)):
        log.warning(f"{model_name} has tensors that its config does not use: {_listed(extras)}.")


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
