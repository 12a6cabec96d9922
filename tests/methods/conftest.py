import pytest
import torch

from dstrain.config.schema import MethodConfig
from dstrain.methods.registry import create_method
from dstrain.models.hf.architecture import load_architecture
from dstrain.models.hf.weight_files import open_weights
from dstrain.models.meta_model import build_meta_model


@pytest.fixture(scope="session")
def sft(lm):
    """The method, with the given settings, and its unsharded network."""

    def make(kind="llama", device="cpu", dtype=torch.float32, **settings):
        architecture = load_architecture(str(lm(kind)))
        method = create_method(MethodConfig.parse({"name": "sft", **settings}), architecture, None)
        meta_model = build_meta_model(architecture, open_weights(lm(kind)), method.heads, dropout=0.0)
        return method, meta_model.replica(torch.device(device), dtype).requires_grad_()

    return make
