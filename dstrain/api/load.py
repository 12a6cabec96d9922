"""Load a model, or a library of experts, for inference."""

from pathlib import Path

import torch

from dstrain.inference.experts import Experts
from dstrain.inference.model import Model, placement
from dstrain.inference.replicas import load_model


def load(
    model: str | Path, *, device: str | torch.device | None = None, precision: str = "auto"
) -> Model | Experts:
    """Load an exported folder, a run folder's latest weights, a library, or a model from the Hub."""
    return load_model(model, *placement(device, precision))
