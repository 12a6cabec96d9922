"""A config's method and network in this process, without the engine."""

import torch

from dstrain.methods.registry import create_method
from dstrain.runs.base_model import base_architecture, base_files, base_meta_model


def untrained(config, device="cpu", dtype=torch.float32):
    method = create_method(config.method, base_architecture(config.model), config.max_length)
    meta_model = base_meta_model(config, method, base_files(config.model))
    return method, meta_model.replica(torch.device(device), dtype)
