"""Every pattern, on packed examples, against a plain softmax over one example at a time."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dstrain.data.example import Example
from dstrain.errors import UserError
from dstrain.methods.base import Request
from dstrain.models.attention.packed import attend
from dstrain.models.attention.packing import Packing
from dstrain.models.attention.patterns import FULL, AttentionPattern
from tests.loading import untrained

CPU = torch.device("cpu")
LENGTHS = [5, 12, 1, 7, 3]
BLOCKS = AttentionPattern(causal=True, block_size=3)


@dataclass(frozen=True)
class WithFirstToken(AttentionPattern):
    def allows(self, query, key):
        return super().allows(query, key) | (key == 0)


def mask_of(pattern, length):
    def sees(query, key):
        in_time = not pattern.causal or key < (query // pattern.block_size + 1) * pattern.block_size
        near = not pattern.window or abs(query - key) < pattern.window
        return (in_time and near) or (isinstance(pattern, WithFirstToken) and key == 0)

    return torch.tensor([[sees(query, key) for key in range(length)] for query in range(length)])


@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=5),
    st.sampled_from([AttentionPattern, WithFirstToken]),
    st.tuples(st.booleans(), st.none() | st.integers(1, 80), st.sampled_from([1, 1, 2, 5])),
)
def test_packed_attention_is_each_examples_own(lengths, kind, fields):
    pattern, states = (
        kind(*fields),
        torch.randn(3, sum(lengths), 2, 4, generator=torch.Generator().manual_seed(0)),
    )
    expected = []
    for query, key, value in states.split(lengths, dim=1):
        scores = torch.einsum("qhd,khd->hqk", query, key) / 2
        shares = scores.masked_fill(~mask_of(pattern, len(query)), -torch.inf).softmax(-1)
        expected.append(torch.einsum("hqk,khd->qhd", shares, value))
    torch.testing.assert_close(attend(*states, Packing(lengths, CPU), pattern), torch.cat(expected))


def test_a_layers_window_narrows_a_pattern_and_never_widens_it():
    patterns = [AttentionPattern(window=own).within(layer) for own in (None, 3, 9) for layer in (None, 5)]
    assert [pattern.window for pattern in patterns] == [None, 5, 3, 3, 9, 5]


def stock_logits(stock, ids, pattern):
    masks = [torch.where(mask_of(pattern, length), 0.0, -torch.inf)[None, None] for length in LENGTHS]
    examples = zip(ids.split(LENGTHS), masks, strict=True)
    return torch.cat([stock(example[None], attention_mask=mask).logits[0] for example, mask in examples])


@pytest.mark.parametrize("pattern", [FULL, BLOCKS, AttentionPattern(window=2)], ids=str)
def test_a_network_attends_as_a_stock_model_does_under_that_mask(make_config, masked_model, lm, pattern):
    ids, packing = torch.arange(sum(LENGTHS)) + 6, Packing(LENGTHS, CPU)
    _, masked = untrained(make_config("unused"))
    _, causal = untrained(make_config("unused", f"model.name={lm('llama')}", "method.name=sft"))
    for network in (masked, causal):
        network.use_pattern(pattern)
    states = {
        masked: masked.encode(ids, packing),
        causal: causal.decode(causal.embed([ids.numpy()]), packing),
    }
    for network, folder in ((masked, masked_model()), (causal, lm("llama"))):
        stock = network.auto_class.from_pretrained(folder, attn_implementation="eager")
        logits = network.through_head(states[network], F.linear)
        torch.testing.assert_close(logits, stock_logits(stock, ids, pattern), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["t5", "bloom"])
def test_a_network_that_would_ignore_a_pattern_refuses_it(make_config, lm, kind):
    _, network = untrained(make_config("unused", f"model.name={lm(kind)}", "method.name=sft"))
    with pytest.raises(UserError, match="takes no AttentionPattern"):
        network.use_pattern(FULL)


@pytest.mark.parametrize(
    ("name", "message"), [("sft", "cannot generate with"), ("cmlm", "attention of its own")]
)
def test_so_does_a_decoder(make_config, masked_model, lm, name, message):
    model = lm("llama") if name == "sft" else masked_model()
    method, network = untrained(make_config("unused", f"model.name={model}", f"method.name={name}"))
    network.use_pattern(BLOCKS)
    with pytest.raises(UserError, match=message):
        method.generate(network, Request([Example("eins")], [0], method.decoding({})))
