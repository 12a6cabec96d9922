"""What a method learns besides the model. It is kept in the method's state, and exported beside the model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dstrain.storage.tensors import specs_of, write_safetensors

_FOLDER = "learned"


def learned_state(name: str, tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> dict[str, Tensor]:
    """Entries for `Method.state`, which an export holds as learned/NAME.safetensors and learned/NAME.json."""
    text = bytearray(json.dumps(about, indent=2).encode() + b"\n")
    entries = {f"{_FOLDER}/{name}/{key}": tensor for key, tensor in tensors.items()}
    return entries | {f"{_FOLDER}/{name}.json": torch.frombuffer(text, dtype=torch.uint8)}


def learned_tensors(name: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    prefix = f"{_FOLDER}/{name}/"
    return {key.removeprefix(prefix): state[key] for key in sorted(state) if key.startswith(prefix)}


def write_learned(export: Path, state: Mapping[str, Tensor]) -> None:
    for key, text in state.items():
        if key == f"{_FOLDER}/{(name := Path(key).stem)}.json":
            (export / _FOLDER).mkdir(exist_ok=True)
            (export / key).write_bytes(text.numpy().tobytes())
            tensors = learned_tensors(name, state)
            write_safetensors(
                (export / key).with_suffix(".safetensors"), specs_of(tensors), tensors.__getitem__
            )
