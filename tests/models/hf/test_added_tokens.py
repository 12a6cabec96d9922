"""Tokens that the user adds get rows. A tokenizer's tokens that have none must not occur."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import dstrain
from dstrain.config.schema import ModelConfig
from tests import hub_models, tiny, tiny_lms
from tests.hub_models import assert_same_weights, stock, tuned
from tests.launching import train_here
from tests.reference import logged

ADD = "model.add_tokens=[<plan>, </plan>]"
ROWS = [{"prompt": "eins", "response": "<plan>one</plan>"}, {"prompt": "<plan>zwei", "response": "two"}]


@pytest.fixture
def rows(tmp_path):
    return f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', ROWS)}"


def tables(model):
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight


@pytest.mark.parametrize("spare", [0, 1, 5])
def test_a_token_takes_a_spare_row_or_starts_as_the_mean(tmp_path, spare):
    size = len(tiny_lms.make_byte_tokenizer())
    base = hub_models.save(tmp_path, "qwen3", vocab_size=size + spare)
    for table, old in zip(tables(hub_models.loaded(base, ADD)), tables(stock(base)), strict=True):
        torch.testing.assert_close(table, torch.cat([old, old.mean(0).expand(max(2 - spare, 0), -1)]))


def test_added_tokens_are_trained_resumed_and_exported(tmp_path, make_config, lm, rows):
    settings = [f"model.name={lm('qwen3')}", "method.name=sft", ADD, rows, "train.batch_size=2"]
    train_here(make_config(tmp_path / "straight", *settings))
    config = make_config(tmp_path / "run", *settings)
    train_here(config, "train.stop_after=2")
    with pytest.raises(dstrain.UserError, match=r"model\.add_tokens"):
        train_here(config, "model.add_tokens=[</plan>, <plan>]")
    export = train_here(config).model
    assert logged(tmp_path / "run", "loss") == logged(tmp_path / "straight", "loss")

    size, tokenizer = len(tiny_lms.make_byte_tokenizer()), transformers.AutoTokenizer.from_pretrained(export)
    ids = tokenizer("<plan>one</plan>", add_special_tokens=False).input_ids
    assert (ids[0], ids[-1]) == (size, size + 1)
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<plan>one</plan>"
    for table in tables(stock(export)):
        assert len(table) == size + 2 and (table[-1] - table[-2]).abs().max() > 1e-2
    assert len(tables(hub_models.loaded(export, ADD))[0]) == size + 2


@pytest.mark.parametrize("kind", ["llama", "qwen3"], ids=["tied", "untied"])
def test_lora_trains_added_tokens_and_peft_loads_them(tmp_path, make_config, lm, rows, kind):
    adapter = tuned(make_config, tmp_path / "run", lm(kind), ADD, rows, "model.adapter={rank: 2}")
    merged = stock(dstrain.export(tmp_path / "run", tmp_path / "merged", merge=True))
    for table, old in zip(tables(merged), tables(stock(lm(kind))), strict=True):
        assert torch.equal(table[:-2], old) and (table[-2:] - old.mean(0)).abs().amax(1).min() > 1e-3
    ids = torch.tensor([[0, 11, merged.config.vocab_size - 1, 12]])
    torch.testing.assert_close(hub_models.by_its_card(adapter)(ids).logits, merged(ids).logits)
    assert_same_weights(dstrain.load(adapter).network.model, merged, 1e-6)


@pytest.mark.parametrize("adapter", ["null", "{rank: 2}"])
def test_experts_with_added_tokens_merge_with_their_base(tmp_path, make_config, lm, rows, adapter):
    expert = tuned(make_config, tmp_path / "run", lm("qwen3"), ADD, rows, f"model.adapter={adapter}")
    dstrain.merge([expert], tmp_path / "half", weights=[0.5])
    start, end, half = (
        model.state_dict()
        for model in (
            hub_models.loaded(lm("qwen3"), ADD),
            *map(hub_models.loaded, (expert, tmp_path / "half")),
        )
    )
    torch.testing.assert_close(half, {name: (start[name] + end[name]) / 2 for name in start})
    dstrain.merge([expert], tmp_path / "dare", weights=[0.5], algorithm="dare", density=1)
    torch.testing.assert_close(stock(tmp_path / "dare").state_dict(), half)


@pytest.mark.parametrize(("spare", "saves_tables"), [(0, True), (9, True), (0, False)])
def test_an_adapter_that_peft_trained_after_a_resize_loads(tmp_path, spare, saves_tables):
    tokenizer = tiny_lms.make_byte_tokenizer()
    model = stock(hub_models.save(tmp_path / "base", "llama", vocab_size=len(tokenizer) + spare))
    tokenizer.add_tokens(["<plan>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    trained_rows = None if saves_tables else [len(tokenizer) - 1]
    settings = peft.LoraConfig(init_lora_weights=False, trainable_token_indices=trained_rows)
    adapted = peft.get_peft_model(model, settings)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=saves_tables)
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert_same_weights(dstrain.load(tmp_path / "adapter").network.model, adapted.merge_and_unload(), 1e-6)


@pytest.mark.parametrize("kind", ["bart", "flan"])
def test_every_table_of_a_seq2seq_model_grows(tmp_path, make_config, lm, rows, kind):
    export = tuned(make_config, tmp_path / "run", lm(kind), ADD, rows, "train.lr=0")
    before, after = (stock(folder, transformers.AutoModelForSeq2SeqLM) for folder in (lm(kind), export))
    old, new = (model(hub_models.IDS, labels=hub_models.IDS).logits for model in (before, after))
    torch.testing.assert_close(new, torch.cat([old, old.mean(2, keepdim=True).expand(-1, -1, 2)], 2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"add_tokens": ["a", ""]}, "cannot be empty"),
        ({"add_tokens": ["a", "a"]}, "listed twice"),
        ({"add_tokens": "a", "adapter": {"kind": "bottleneck"}}, "Use LoRA"),
        ({"add_tokens": "a", "adapter": {}, "trim_vocab": True}, "Remove trim_vocab"),
    ],
)
def test_tokens_that_cannot_be_added_are_refused(settings, message):
    with pytest.raises(dstrain.UserError, match=message):
        ModelConfig.parse({"name": "model", **settings})


@pytest.fixture
def surplus(tmp_path, lm):
    """A model whose tokenizer has two tokens more than its embedding."""
    folder, tokenizer = Path(shutil.copytree(lm("qwen3"), tmp_path / "base")), tiny_lms.make_byte_tokenizer()
    tokenizer.add_tokens(["<plan>"])
    tokenizer.add_special_tokens({"pad_token": "<picture>"})
    tokenizer.save_pretrained(folder)
    return folder


def test_tokens_without_a_row_do_no_harm_while_they_do_not_occur(tmp_path, make_config, lm, surplus):
    tuned(make_config, tmp_path / "plain", lm("qwen3"), "model.trim_vocab=true")
    export = tuned(make_config, tmp_path / "run", surplus, "model.trim_vocab=true")
    assert logged(tmp_path / "run", "loss") == logged(tmp_path / "plain", "loss")
    assert stock(export).config.vocab_size == stock(lm("qwen3")).config.vocab_size


def test_a_token_without_a_row_is_refused_where_it_occurs(tmp_path, make_config, surplus, rows):
    with pytest.raises(dstrain.UserError, match=r"training data has the token '<plan>'.*model\.add_tokens"):
        tuned(make_config, tmp_path / "run", surplus, rows)
    with pytest.raises(dstrain.UserError, match="input has the token '<plan>'"):
        dstrain.load(surplus).generate("<plan>")
    with pytest.raises(dstrain.UserError, match="input has the token '<plan>'"):
        dstrain.evaluate(surplus, tmp_path / "rows.jsonl", ["loss"])
    export = tuned(make_config, tmp_path / "run", surplus, rows, "model.add_tokens=<plan>")
    assert stock(export).config.vocab_size == stock(surplus).config.vocab_size + 1


def test_the_tokenizer_of_another_model_is_refused(tmp_path):
    with pytest.raises(dstrain.UserError, match="has embeddings for 200"):
        hub_models.loaded(hub_models.save(tmp_path, "qwen3", vocab_size=200))
