import copy

import pytest
import torch
from torch import nn

from dstrain.kernels import matmul
from dstrain.kernels.linear import FasterLinear, use_faster_matmuls


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("tokens", [50, 2], ids=["by oneDNN", "too few rows for it"])
@pytest.mark.parametrize(("bias", "frozen"), [(True, False), (False, False), (True, True)])
def test_outputs_and_gradients_equal_pytorchs_own(monkeypatch, tokens, bias, frozen):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    torch.manual_seed(0)
    stock = nn.Linear(130, 141, bias).requires_grad_(not frozen)
    ours = copy.deepcopy(stock)
    use_faster_matmuls(ours, torch.float32)
    assert type(ours) is FasterLinear
    states, upstream = torch.randn(3, tokens, 130, requires_grad=True), torch.randn(3, tokens, 141)

    def results(layer):
        output = layer(states)
        return output, *torch.autograd.grad(
            output, [states, *([] if frozen else layer.parameters())], upstream
        )

    torch.testing.assert_close(results(ours), results(stock), rtol=1e-4, atol=1e-4)
