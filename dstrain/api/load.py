"""Load a model, or a library of experts, for inference."""

from pathlib import Path

import torch

from dstrain.config.arguments import checked
from dstrain.inference.experts import Experts
from dstrain.inference.model import Model, placement
from dstrain.inference.replicas import load_model
from dstrain.runs.checkpoint_choice import as_choice


@checked
def load(
    model: str | Path,
    *,
    checkpoint: int | str | None = None,
    device: str | int | torch.device | None = None,
    precision: str = "auto",
) -> Model | Experts:
    """Load a model, or a library of experts, into this process for inference.

    Args:
        model: An exported folder, an adapter, a run folder, a library of experts or a Hub name.
        checkpoint: For a run folder: a step, or `best`. By default the latest checkpoint.
        device: Where to put the weights. By default `cuda` if there is a GPU, else `cpu`.
        precision: `bf16`, `fp32`, or `auto`, which is bf16 on a GPU that supports it and fp32 elsewhere.

    Returns:
        `Experts` for a library, and otherwise a `Model`. Both have a `generate` method.

    Example:
        >>> model = dstrain.load("runs/de-en", device="cpu")
        >>> model.generate("rot oder blau")
        'red or blue'
    """
    return load_model(model, *placement(device, precision), checkpoint=as_choice(checkpoint))
