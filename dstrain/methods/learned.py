"""Store what a method learns besides the model, such as the instruction of `bilevel`.

It is kept in the method's state, and so in checkpoints. An export holds it in the folder `learned`.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dstrain.storage.tensors import specs_of, write_safetensors

_FOLDER = "learned"


def learned_state(name: str, tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return entries for `Method.state` that hold `tensors`, and their description `about` as JSON.

    An export writes them as learned/NAME.safetensors and learned/NAME.json.

    Example:
        >>> state = learned_state("prompt", {"vectors": torch.ones(2)}, about={"version": 1})
        >>> list(state)
        ['learned/prompt/vectors', 'learned/prompt.json']
        >>> learned_tensors("prompt", state)
        {'vectors': tensor([1., 1.])}
    """
    text = bytearray(json.dumps(about, indent=2).encode() + b"\n")
    entries = {f"{_FOLDER}/{name}/{key}": tensor for key, tensor in tensors.items()}
    return entries | {f"{_FOLDER}/{name}.json": torch.frombuffer(text, dtype=torch.uint8)}


def learned_tensors(name: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that `learned_state` stored under `name`, with their original keys."""
    prefix = f"{_FOLDER}/{name}/"
    return {key.removeprefix(prefix): state[key] for key in sorted(state) if key.startswith(prefix)}


def write_learned(export: Path, state: Mapping[str, Tensor]) -> None:
    """Write everything that `learned_state` put in a method's `state` into the folder `export`."""
    for key, text in state.items():
        if key == f"{_FOLDER}/{(name := Path(key).stem)}.json":
            (export / _FOLDER).mkdir(exist_ok=True)
            (export / key).write_bytes(text.numpy().tobytes())
            tensors = learned_tensors(name, state)
            write_safetensors(
                (export / key).with_suffix(".safetensors"), specs_of(tensors), tensors.__getitem__
            )
