import pytest
import torch

from dstrain.models.attention import mixing
from dstrain.models.attention.packing import Packing
from tests.pretended.kernels import flash_attention

CPU = torch.device("cpu")


def test_the_variable_length_call_means_what_the_padded_path_does(monkeypatch):
    def doubled(*arguments, **options):
        return [2 * flash_attention(*arguments, **options)[0]]

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_attention)
    mixing.self_check(CPU)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", doubled)
    with pytest.raises(AssertionError):
        mixing.self_check(CPU)


def test_editing_one_example_leaves_the_others_unchanged():
    both = mixing.Mixing(Packing([9, 2, 3], CPU), Packing([7, 3, 4], CPU), [0, 1, 2])
    states = torch.randn(3, 28, 2, 4)
    edited = torch.from_numpy(both.both.span % 3 == 1)
    options = {"scale": None, "dropout": 0.0, "window": None}
    before, after = (
        both.attend(None, *part, both.both, **options) for part in (states, states + edited[:, None, None])
    )
    assert torch.equal(before[~edited], after[~edited])
    assert not torch.allclose(before[edited], after[edited])


@pytest.mark.gpu
def test_the_variable_length_kernel_is_used():
    assert mixing.usable("variable-length mix attention", mixing.self_check, torch.device("cuda", 0))
