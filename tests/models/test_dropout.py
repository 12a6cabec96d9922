import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dstrain.models.attention.packed import attend
from dstrain.models.attention.packing import Packing
from dstrain.models.dropout import drop, replace_dropout


@pytest.mark.parametrize("rate", [0.0, 0.01, 0.1, 0.9])
def test_the_rate_is_kept_and_so_is_the_mean(rate):
    torch.manual_seed(0)
    dropped = drop(torch.ones(1001, 999), rate)
    assert (dropped == 0).float().mean().item() == pytest.approx(rate, abs=1e-3)
    assert dropped.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)


def test_a_checkpointed_layer_gets_the_gradient_of_the_mask_that_it_used():
    layer, ones = nn.Dropout(0.5), torch.ones(3, 67, requires_grad=True)
    replace_dropout(layer)
    first = checkpoint(layer, ones, use_reentrant=False)
    assert not torch.equal(first, layer(ones))
    assert torch.equal(torch.autograd.grad(first.sum(), ones)[0], first)
    assert torch.equal(layer.eval()(ones), ones)


def test_attention_with_dropout_averages_to_attention_without():
    torch.manual_seed(0)
    packing, states = Packing([5, 2, 3], torch.device("cpu")), torch.randn(3, 10, 1, 8)
    many_heads = attend(*states.expand(-1, -1, 4000, -1), packing, dropout=0.3)
    assert many_heads.std(1).min() > 0
    torch.testing.assert_close(many_heads.mean(1, keepdim=True), attend(*states, packing), atol=0.08, rtol=0)
