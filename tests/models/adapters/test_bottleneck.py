"""Bottleneck adapters, against the paper's formula on a stock model."""

import pytest
import torch
from transformers.activations import gelu_new

from dstrain.config.adapter import AdapterConfig
from dstrain.config.schema import MethodConfig
from dstrain.data.batches import MicroBatch
from dstrain.data.example import Example
from dstrain.methods.registry import create_method
from dstrain.models.hf.architecture import load_architecture
from dstrain.models.hf.weight_files import open_weights
from dstrain.models.meta_model import build_meta_model
from tests import tiny
from tests.tiny_lms import load_stock, stock_loss

ENDS = {
    "t5": ("SelfAttention.o", "DenseReluDense.wo"),
    "llama": ("self_attn.o_proj", "mlp.down_proj"),
    "gpt2": ("attn.c_proj", "mlp.c_proj"),
    "opt": ("self_attn.out_proj", "fc2"),
}


@pytest.mark.parametrize("kind", ENDS)
def test_one_follows_each_self_attention_and_feed_forward(lm, kind):
    architecture, stock = load_architecture(str(lm(kind))), load_stock(lm(kind))
    method = create_method(MethodConfig(name="sft"), architecture, None)
    adapter = AdapterConfig(kind="bottleneck", reduction=4)
    meta_model = build_meta_model(architecture, open_weights(lm(kind)), dict, dropout=0.0, adapter=adapter)
    trained = {name for name, weight in meta_model.network.weights().items() if weight.requires_grad}
    assert trained == {
        n for n in meta_model.weights.shapes if "bottleneck" in n or "norm" in n or ".ln_" in n
    }
    network = meta_model.replica(torch.device("cpu"), torch.float32)
    examples = method.layout([Example(**row) for row in tiny.make_rows(3)])

    def loss():
        total = method.loss(network, MicroBatch(examples, [0, 1, 2], seed=0, step=1))["tokens"]
        return float(total / method.terms(examples)["tokens"].divisor)

    ends = [name for name, _ in stock.named_modules() if name.endswith(ENDS[kind])]
    added = {name: network.model.get_submodule(name).bottleneck for name in ends}
    assert len([name for name in trained if "bottleneck" in name]) == 4 * len(added)
    assert torch.cat([b.down.weight for b in added.values()]).std() == pytest.approx(0.01, rel=0.2)
    for bottleneck in added.values():
        bottleneck.up.weight.zero_()
    assert loss() == pytest.approx(stock_loss(stock, examples).item(), rel=1e-5), "as without adapters"

    for name, own in added.items():
        for parameter in own.parameters():
            parameter.normal_(std=0.3)
        stock.get_submodule(name).register_forward_hook(lambda _, x, y, b=own: y + b.up(gelu_new(b.down(y))))
    assert loss() == pytest.approx(stock_loss(stock, examples).item(), rel=1e-5)
