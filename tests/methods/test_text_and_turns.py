"""Plain text and conversations, through the built-in methods."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dstrain
from dstrain.cli.preview_page import print_preview
from dstrain.data.example import Example, Message
from dstrain.data.text import chunks
from dstrain.data.tokens import Role
from dstrain.errors import UserError
from dstrain.evaluation.shots import with_shots
from dstrain.methods.masked.layout import Markers
from dstrain.preflight.preview import preview_of
from dstrain.training.spec import build_run_spec
from tests import tiny
from tests.launching import train_here
from tests.reference import logged
from tests.tiny_lms import load_stock

DOCUMENTS = [" ".join(row["response"] for row in tiny.make_rows(count, count)) for count in (1, 2, 9, 12)]
HISTORY = (Message("system", "eins"), Message("user", "zwei"), Message("assistant", "two"))


def as_text(text):
    return Example("", text, is_text=True)


@pytest.fixture
def text_config(make_config, tmp_path):
    tiny.write_rows(tmp_path / "text.jsonl", [{"text": text} for text in DOCUMENTS])
    data = [f"data.{key}={tmp_path / 'text.jsonl'}" for key in ("train", "valid")]
    return lambda *overrides: make_config(tmp_path / "run", *data, "data.max_length=16", *overrides)


def plain_loss(model, pieces):
    """The summed next-token loss of token sequences, and the number of tokens in that sum."""
    rows = [torch.tensor(ids).long() for ids in pieces]
    total = sum(F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum") for ids in rows)
    return total.item(), sum(len(ids) - 1 for ids in rows)


@pytest.mark.parametrize("name", ["diffusion", "cmlm"])
def test_roles_are_named_only_after_an_assistant_turn(make_config, tmp_path, name):
    layout = build_run_spec(make_config(tmp_path, f"method.name={name}")).method.layout
    unnamed = replace(layout, names_roles=False)

    def same(layout, history, prompt):
        one, other = layout([Example("drei", "three", history), Example(prompt, "three")])
        return one.ids.tolist() == other.ids.tolist()

    assert same(layout, HISTORY, "System: eins\nUser: zwei\nAssistant: two\nUser: drei")
    assert same(layout, HISTORY[:1], "eins\ndrei")
    assert same(unnamed, HISTORY, "eins\nzwei\ntwo\ndrei")
    assert layout.splits_turns and layout.fingerprint != unnamed.fingerprint


def test_markers_fall_back_to_bos_and_eos(make_config, tmp_path):
    tokenizer = build_run_spec(make_config(tmp_path)).method.layout.tokenizer
    usual = Markers.of(tokenizer)
    tokenizer.stock.cls_token = tokenizer.stock.sep_token = None
    assert Markers.of(tokenizer) == usual
    tokenizer.stock.eos_token = None
    with pytest.raises(UserError, match="sep_token or eos_token"):
        Markers.of(tokenizer)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_causal_layout_gives_text_no_template(sft, kind):
    layout = sft(kind, chat_template="tulu")[0].layout
    stock, rows = layout.tokenizer.stock, [as_text("red blue"), Example("rot", "red")]
    start = stock.eos_token_id if stock.bos_token_id is None else stock.bos_token_id
    text, chat = layout(rows)
    assert text.ids.tolist() == [
        start,
        *stock.encode("red blue", add_special_tokens=False),
        stock.eos_token_id,
    ]
    assert text.roles.tolist() == [Role.FRAME, *[Role.RESPONSE] * (len(text) - 2), Role.END]
    assert chat.ids.tolist() == layout(rows[1:])[0].ids.tolist()
    assert [p.ids.tolist() for p in layout.prompts(rows)] == [[start], chat.ids[~chat.answer].tolist()]


def test_a_masked_layout_frames_every_chunk_as_its_decoding_canvas(text_config):
    spec = build_run_spec(text_config())
    layout, train = spec.method.layout, spec.train
    assert len(train) > len(DOCUMENTS)
    for index in range(len(train)):
        chunk = train[index]
        text = chunk.ids[chunk.roles == Role.RESPONSE].tolist()
        assert chunk.ids.tolist() == [layout.markers.start, *text, layout.markers.end]
        assert layout.prompt_alone(chunk, 8).tolist() == [layout.markers.start]
        assert len(layout.canvas(chunk, len(text), 16)) == len(chunk)
        assert train.example(index).response.strip() == layout.tokenizer.decode(text)
    assert sum(train[index].count(Role.END) for index in range(len(train))) == len(DOCUMENTS)
    assert "".join(train.example(index).response for index in range(len(train))) == "".join(DOCUMENTS)


def test_diffusion_trains_on_text(text_config):
    config = text_config("train.steps=2")
    train_here(config)
    assert np.isfinite([*logged(config.output, "length_loss"), logged(config.output, "valid_loss")[-1]]).all()


def test_sft_trains_validates_and_evaluates_on_text_as_plain_transformers(text_config, lm, capsys, tmp_path):
    config = text_config("method.name=sft", f"model.name={lm()}", "train.steps=1", "train.batch_size=4")
    spec = build_run_spec(config)
    print_preview(preview_of(spec, 2, 1), full=False)
    assert "0 dropped, 0 truncated" in capsys.readouterr().out

    outcome = train_here(config)
    total, count = plain_loss(load_stock(lm()), [example.ids for example in spec.step_source(1)])
    assert logged(config.output, "loss") == pytest.approx([total / count], abs=1e-4)
    trained = load_stock(outcome.model)
    total, count = plain_loss(trained, [spec.valid[index].ids for index in range(len(spec.valid))])
    assert logged(config.output, "valid_loss")[-1] == pytest.approx(total / count, abs=1e-4)
    assert logged(config.output, "valid_bleu") == [None]

    positions = spec.method.architecture.max_length
    documents = [" ".join(["red blue"] * positions), "green"]
    laid_out = spec.method.layout(list(map(as_text, documents)))
    total, count = plain_loss(trained, [cut.ids for whole in laid_out for cut in chunks(whole, positions)])
    assert count == sum(len(whole) - 1 for whole in laid_out) > positions
    data = tmp_path / "long.jsonl"
    tiny.write_rows(data, [{"text": text} for text in documents])
    scores = dstrain.evaluate(outcome.model, data, ["loss"], ranks=1, precision="fp32")
    assert scores == pytest.approx({"loss": total / count}, abs=1e-4)


@pytest.mark.parametrize(("name", "kind"), [("cmlm", None), ("sft", "t5"), ("bilevel", "llama")])
def test_other_methods_refuse_text(text_config, lm, name, kind):
    model = [f"model.name={lm(kind)}"] if kind else []
    with pytest.raises(UserError, match="line 1: the row is plain text, but this method"):
        build_run_spec(text_config(f"method.name={name}", *model))


def test_text_is_refused_for_scoring_by_seq2seq_and_as_a_shot(sft):
    method, network = sft("t5")
    with pytest.raises(UserError, match="plain text"):
        method.log_likelihoods(network, [as_text("red")], 100)
    with pytest.raises(UserError, match="--shots needs rows with a prompt"):
        with_shots([Example("rot", "red")], [as_text("red")], 1, 0)
