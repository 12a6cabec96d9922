"""Build a model's transformers class without weights, and ask it which tensors must keep their dtype."""

import copy
import re
from typing import Any

import torch
import transformers

from dstrain.models.hf.architecture import Architecture
from dstrain.models.meta_device import on_meta_device

_AUTO_CLASSES: dict[str, Any] = {
    "masked": transformers.AutoModelForMaskedLM,
    "causal": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
}


def stock_model(architecture: Architecture, dtype: torch.dtype) -> Any:
    """Return the model that transformers would load an export in `dtype` into, on the meta device."""
    with on_meta_device():
        return _AUTO_CLASSES[architecture.family].from_config(
            copy.deepcopy(architecture.config), dtype=dtype, trust_remote_code=False
        )


def kept_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return the tensors of a `stock_model` in `dtype` that are not rounded to it, with their own dtypes.

    They are its buffers, such as a router's bias or rotary frequencies, and the parameters that transformers
    keeps in fp32.
    """
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    kept = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.dtype != dtype:
            kept[name] = parameter.dtype
        elif any(re.search(pattern, name) for pattern in patterns):
            kept[name] = torch.float32
    for name, buffer in model.named_buffers(remove_duplicate=False):
        kept[name] = torch.float32 if buffer.is_floating_point() else buffer.dtype
    return kept
