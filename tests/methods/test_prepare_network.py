"""A plug-in that adds a token and changes the attention pattern, through training, export and loading."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import dstrain
from dstrain.data.batches import MicroBatch
from dstrain.errors import UserError
from dstrain.methods.sft.method import Sft
from dstrain.models.attention.patterns import AttentionPattern
from dstrain.models.vocabulary import GrownWeights
from dstrain.training.spec import build_run_spec
from tests.launching import train_each, train_here
from tests.reference import logged, saved_tensors
from tests.tiny_lms import load_stock

WINDOW = 3


class Nearsighted(Sft):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.architecture.tokenizer.stock.add_tokens(["<new>"], special_tokens=True)

    def prepare_network(self, network):
        assert all(weight.is_meta for weight in network.parameters())
        network.use_pattern(AttentionPattern(causal=True, window=WINDOW))
        network.grow_vocabulary(len(self.architecture.tokenizer.stock))


@pytest.fixture
def configure(make_config, lm):
    return lambda output, *more: make_config(
        output, f"model.name={lm()}", f"method.name={__name__}:Nearsighted", *more
    )


def windowed_loss(stock, examples):
    total = 0
    for example in examples:
        ids = torch.from_numpy(example.ids).long()[None]
        mask = torch.ones(len(example), len(example)).tril().triu(1 - WINDOW).log()[None, None]
        labels = ids.masked_fill(~torch.from_numpy(example.answer), -100)
        total += stock(ids, attention_mask=mask, labels=labels).loss.item() * example.answer.sum()
    return total / sum(example.answer.sum() for example in examples)


def test_the_change_holds_in_training_on_a_resume_and_in_the_export(configure, lm, tmp_path):
    config = configure(tmp_path / "run", "train.stop_after=2")
    spec, stock = build_run_spec(config), load_stock(lm())
    size, examples = stock.config.vocab_size, spec.step_source(1)
    table = stock.resize_token_embeddings(size + 1).weight.data
    table[size] = table[:size].mean(0)

    train_each([config], ranks=2)
    assert logged(config.output, "loss")[0] == pytest.approx(windowed_loss(stock, examples), rel=1e-5)

    exported = train_here(config, "train.stop_after=null").model
    tuned, loaded = load_stock(exported), dstrain.load(exported)
    assert transformers.AutoTokenizer.from_pretrained(exported).convert_tokens_to_ids("<new>") == size
    saved = saved_tensors(config.output)["model.model.embed_tokens.weight"]
    assert torch.equal(tuned.get_input_embeddings().weight, saved) and len(saved) == size + 1
    sums = loaded.method.loss(loaded.network, MicroBatch(examples, list(range(len(examples))), 0, 1))
    loss = sums["tokens"].item() / loaded.method.terms(examples)["tokens"].divisor
    assert loss == pytest.approx(windowed_loss(tuned, examples), rel=1e-5)


@pytest.mark.parametrize("setting", ["model.adapter={kind: lora}", "model.trim_vocab=true"])
def test_a_run_whose_export_would_lack_the_new_row_is_refused(configure, tmp_path, setting):
    with pytest.raises(UserError, match="adds tokens, so it must train every weight"):
        train_here(configure(tmp_path / "run", setting))
    assert not (tmp_path / "run").exists()


class Stored:
    def __init__(self, **tensors):
        self.tensors, self.shapes = tensors, {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def read(self, name, start, stop):
        assert 0 <= start <= stop <= self.tensors[name].numel()
        return self.tensors[name].flatten()[start:stop]


@given(st.sampled_from([(5,), (5, 3), (4100, 2)]), st.integers(1, 3), st.data())
def test_any_slice_of_a_grown_table_is_the_old_rows_and_then_their_mean(shape, added, data):
    old = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    expected = np.concatenate([old, *[old.mean(0, keepdims=True)] * added]).ravel()
    back, length = (data.draw(st.integers(1, min(len(expected), 20))) for _ in range(2))
    start = len(expected) - back
    stop = min(start + length, len(expected))
    grown = GrownWeights(Stored(table=torch.from_numpy(old)), ["table"], shape[0] + added)
    np.testing.assert_allclose(grown.read("table", start, stop), expected[start:stop], atol=1e-6)
