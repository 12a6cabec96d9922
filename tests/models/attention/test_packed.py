"""Packed examples give what each would alone, in every masked family."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from dstrain.kernels.sdpa import sdpa
from dstrain.models.attention import flash, packed
from dstrain.models.attention.packing import Packing
from dstrain.models.masked import EncoderPass
from tests import tiny
from tests.loading import untrained
from tests.pretended.kernels import flash_attention

CPU = torch.device("cpu")
LENGTHS = [5, 64, 1, 17, 9]  # the longest fills XLM-R's positions, and outgrows ModernBERT's window


def random_ids(seed=0):
    return torch.randint(4, 100, (sum(LENGTHS),), generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("model_type", [*tiny.MASKED_TYPES, *tiny.RELATIVES])
def test_logits_equal_a_stock_models(make_config, masked_model, model_type):
    _, network = untrained(make_config("unused", f"model.name={masked_model(model_type)}"))
    stock = transformers.AutoModelForMaskedLM.from_pretrained(masked_model(model_type))
    ids = random_ids()
    expected = torch.cat([stock(example[None]).logits[0] for example in ids.split(LENGTHS)])
    logits = network.through_head(network.encode(ids, Packing(LENGTHS, CPU)), F.linear)
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("model_type", [*tiny.MASKED_TYPES, *tiny.RELATIVES])
def test_editing_one_example_leaves_the_others_alone(make_config, masked_model, model_type):
    _, network = untrained(make_config("unused", f"model.name={masked_model(model_type)}"))
    ids, packing = random_ids(), Packing(LENGTHS, CPU)
    edited = torch.from_numpy(packing.span == 3)
    before, after = (network.encode(version, packing) for version in (ids, ids.where(~edited, random_ids(1))))
    assert torch.equal(before[~edited], after[~edited])
    assert not torch.allclose(before[edited], after[edited])


def test_the_flash_call_asks_for_what_the_block_mask_gives(monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_attention)
    packed.self_check(CPU)
    flash.dropout_self_check(CPU)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", lambda q, k, v, *_, **__: [q + k + v])
    for check in (packed.self_check, flash.dropout_self_check):
        with pytest.raises(AssertionError):
            check(CPU)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_the_flash_call_fits_pytorchs_own_operator_and_its_derivative(dropout):
    meta = torch.device("meta")
    query, key = (torch.empty(96, heads, 256, device=meta, dtype=torch.bfloat16) for heads in (4, 2))
    states, packing = [query.requires_grad_(), key.requires_grad_()], Packing(LENGTHS, meta)
    output = flash.flash_attention(query, key, key, packing, packing, scale=None, window=3, dropout=dropout)
    assert output.shape == query.shape
    assert [grad.shape for grad in torch.autograd.grad(output.sum(), states)] == [query.shape, key.shape]


def test_sdpa_never_offers_cudnn_and_leaves_the_other_choices_alone(monkeypatch):
    backends = torch.backends.cuda
    chosen = lambda *_: (backends.cudnn_sdp_enabled(), backends.flash_sdp_enabled())  # noqa: E731
    monkeypatch.setattr(F, "scaled_dot_product_attention", chosen)
    assert (sdpa(), chosen()) == ((False, True), (True, True))
    with sdpa_kernel(SDPBackend.MATH):
        assert sdpa() == (False, False)


@pytest.mark.parametrize("model_type", [*tiny.MASKED_TYPES, *tiny.RELATIVES])
def test_passes_together_give_what_each_does_alone(make_config, masked_model, model_type):
    _, network = untrained(make_config("unused", f"model.name={masked_model(model_type)}"))
    ids, packing, short = random_ids(), Packing(LENGTHS, CPU), Packing([4, 3], CPU)
    wanted, network = torch.tensor([0, 7, 95]), network.requires_grad_()
    passes = EncoderPass(ids[:7], short, requires_grad=False), EncoderPass(ids, packing, wanted=wanted)
    aside, chosen = network.encode_together(*passes)
    torch.testing.assert_close(aside, network.encode(ids[:7], short))
    torch.testing.assert_close(chosen, network.encode(ids, packing)[wanted])
    assert (aside.requires_grad, chosen.requires_grad) == (False, True)


@pytest.mark.gpu
def test_the_variable_length_kernel_passes_its_self_check():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs an Ampere card or later")
    packed.self_check(torch.device("cuda", 0))
    flash.dropout_self_check(torch.device("cuda", 0))
