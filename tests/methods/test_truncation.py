"""The task survives truncation in every built-in layout, in training and at inference."""

import json

import pytest

import dstrain
from dstrain.api.generate import generate_one
from dstrain.config.data import DataConfig
from dstrain.config.schema import MethodConfig
from dstrain.data.corpus import load_corpora
from dstrain.data.example import Example, Message
from dstrain.data.tokens import Role
from dstrain.evaluation.shots import with_shots
from dstrain.inference.model import Model
from dstrain.methods.fitting import fit_prompt, fit_scored
from dstrain.methods.registry import create_method
from dstrain.models.hf.architecture import load_architecture
from dstrain.models.hf.weight_files import open_weights
from dstrain.models.meta_model import build_meta_model
from tests import chats, tiny
from tests.chats import assistant, calling, result, user
from tests.data.samples import Letters

FILLER = " ".join(["Hund und Katze"] * 70)
ROW = {"system": "rot", "instruction": "eins zwei", "context": FILLER, "response": "one two"}
METHODS = {
    "plain": ("llama", {"name": "sft"}),
    "template": ("llama", {"name": "sft", "chat_template": "tulu"}),
    "seq2seq": ("t5", {"name": "sft"}),
    "canvas": ("llama", {"name": "diffusion"}),
    "diffusion": ("masked", {"name": "diffusion"}),
    "cmlm": ("masked", {"name": "cmlm"}),
    "bilevel": ("t5", {"name": "bilevel"}),
}


@pytest.fixture
def method_for(lm, masked_model):
    def make(name, **more):
        kind, settings = METHODS[name]
        folder = masked_model() if kind == "masked" else lm(kind)
        return create_method(MethodConfig.parse(settings | more), load_architecture(str(folder)), 64)

    return make


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return chats.save_chat_model(tmp_path_factory.mktemp("chat"))


def loaded(method):
    files = open_weights(method.architecture.folder)
    meta_model = build_meta_model(method.architecture, files, method.heads, prepare=method.prepare_network)
    return Model(method, meta_model.replica("cpu", meta_model.network.model.dtype))


def corpus_of(method, rows, folder):
    data = DataConfig.parse({"train": tiny.write_rows(folder / "rows.jsonl", rows)})
    return load_corpora(data, method.layout, method.max_length)[0]


def text_of(method, ids):
    return method.architecture.tokenizer.stock.decode(list(ids))


@pytest.mark.parametrize("name", METHODS)
def test_training_cuts_only_the_context(method_for, name, tmp_path):
    method = method_for(name)
    [tokens] = corpus_of(method, [ROW], tmp_path)
    [whole] = method.layout([Example(f"eins zwei\n\n{FILLER}", "one two", (Message("system", "rot"),))])
    end = len(whole) - 1 - (whole.roles[::-1] == Role.PROMPT).argmax()
    tail = whole.ids[end + 1 :].tolist()
    assert tokens.ids.tolist() == whole.ids[: 64 - len(tail)].tolist() + tail
    assert "eins zwei\n\nHund und" in text_of(method, tokens.ids)


@pytest.mark.parametrize("template", ["alternates", "forgets thoughts", "moves the system", "two closers"])
def test_each_turn_of_a_long_chat_is_trained_once_after_its_question(chat_model, template, tmp_path):
    settings = MethodConfig.parse({"name": "sft", "chat_template": chats.TEMPLATES[template]})
    method = create_method(settings, load_architecture(str(chat_model)), 110)
    system = [{"role": "system", "content": "Be kind."}] * (template != "alternates")
    turns = [turn for n in range(9) for turn in (user(f"Ask {n}?"), assistant(f"Say {n}."))]
    corpus, scored = corpus_of(method, [{"messages": system + turns}], tmp_path), []
    for tokens in corpus:
        text, answers = text_of(method, tokens.ids), text_of(method, tokens.ids[tokens.answer])
        own = [n for n in range(9) if f"Say {n}." in answers]
        assert len(tokens) <= 110 and ("Be kind." in text) == bool(system)
        assert all(f"Ask {n}?" in text for n in own)
        scored += own
    assert scored == list(range(9))


def test_a_tools_result_is_cut_before_the_question(chat_model, tmp_path):
    settings = MethodConfig.parse({"name": "sft", "chat_template": chats.TEMPLATES["next role"]})
    method = create_method(settings, load_architecture(str(chat_model)), 120)
    turns = [user("When is the tide?"), calling("Kiel"), result("Low."), calling("Hull")]
    turns += [result(f"Table: {FILLER} High at six."), assistant("At six.")]
    first, last = corpus_of(method, [{"messages": turns}], tmp_path)
    assert "Kiel" in text_of(method, first.ids[first.answer])
    text = text_of(method, last.ids)
    assert len(last) == 120 and "Kiel" not in text
    assert all(part in text for part in ("When is the tide?", "Hull", "Table:", "at six.", "At six."))


@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("template", "bilevel")])
def test_evaluate_counts_a_cut_prompt_and_the_model_reads_its_instruction(method_for, name, tmp_path):
    model = loaded(method_for(name))
    rows = [ROW | {"context": "Maus"}, ROW, ROW | {"instruction": "drei vier"}]
    data, output = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out.jsonl"
    decoding = {"steps": 1, "length": 3} if name in ("diffusion", "cmlm") else {"max_new_tokens": 2}
    read = []
    embeddings = model.network.model.get_input_embeddings()
    for module in model.network.modules():
        if getattr(module, "weight", None) is embeddings.weight and hasattr(module, "num_embeddings"):
            module.register_forward_pre_hook(lambda _, ids: read.extend(ids[0].flatten().tolist()))
    for metric in ("loss", "exact_match"):
        read.clear()
        scores = dstrain.evaluate(model, data, [metric], decoding=decoding, draws=1, output=output)
        assert scores["truncated"] == {"rows": 2, "prompt": 2}
        assert "drei vier\n\nHund" in text_of(model.method, read)
        assert [json.loads(line).get("truncated") for line in output.open()] == [None, ["prompt"], ["prompt"]]
    assert "truncated" not in dstrain.evaluate(model, data, ["loss"], draws=1, limit=1)


@pytest.fixture
def warnings(monkeypatch):
    lines = []
    monkeypatch.setattr("dstrain.evaluation.truncation.log.warning", lines.append)
    return lines


def test_every_command_warns_with_the_count_and_the_first_row(method_for, tmp_path, warnings):
    model, short = loaded(method_for("plain")), {"max_new_tokens": 1}
    data = tiny.write_rows(tmp_path / "rows.jsonl", [ROW | {"context": ""}, ROW])
    dstrain.evaluate(model, data, ["loss"])
    dstrain.generate(model, data, decoding=short)
    model.generate(["eins", FILLER], **short)
    generate_one(model, FILLER, decoding=short)
    model.generate("eins", **short)
    told = "did not fit into what the model reads: 1 had the prompt cut. The first is"
    assert warnings == [
        *[f"1 of 2 rows {told} {data}, line 2."] * 2,
        f"1 of 2 rows {told} prompt 2.",
        f"1 of 1 row {told} prompt 1.",
    ]


@pytest.mark.parametrize(
    ("name", "settings"), [("plain", {}), ("diffusion", {}), ("cmlm", {"max_source_length": 50})]
)
def test_shots_go_before_the_prompt_is_cut(method_for, name, settings, tmp_path):
    rows = [
        {"prompt": f"{word} rot blau gelb Hund Katze und Maus oder Hund", "response": "red blue"}
        for word in tiny.WORDS
    ]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    scores = dstrain.evaluate(loaded(method_for(name, **settings)), data, ["loss"], shots=11, limit=3)
    assert scores["truncated"] == {"rows": 3, "shots": 3}


def test_a_masked_models_long_choice_is_counted(method_for, tmp_path):
    rows = [
        {"prompt": "eins", "response": "one", "choices": ["one", other]} for other in ("two", "two " * 70)
    ]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    scores = dstrain.evaluate(loaded(method_for("cmlm")), data, ["accuracy"])
    assert scores["truncated"] == {"rows": 1, "response": 1}


def spelt(tokens):
    return "".join(map(chr, tokens.ids))


def test_a_shot_of_several_turns_goes_whole():
    shot = Example("c", "D", (Message("user", "a"), Message("assistant", "B")))
    [row] = with_shots([Example("q", "R")], [shot], 1, seed=0)
    [tokens] = Letters()([row])
    assert [spelt(fit_prompt(row, tokens, Letters(), limit)) for limit in (13, 12)] == [
        "^a|B$c|D$q|R$",
        "^q|R$",
    ]


def test_all_choices_of_a_row_follow_the_same_shots():
    choices = ("R", "SSSS")
    rows = [Example("q", choice, choices=choices) for choice in choices]
    rows = with_shots(rows, [Example("a", "B")] * 2, 2, seed=0)
    assert list(map(spelt, fit_scored(rows, Letters(), 13))) == ["^a|B$q|R$", "^a|B$q|SSSS$"]
