"""Runs on conversations: what the export writes in plain transformers, and what an old run is told."""

import json
import logging

import pytest
import transformers

import dstrain
from dstrain.config.loading import load_config
from dstrain.data.example import Example
from dstrain.errors import UserError
from dstrain.evaluation.metrics import score
from dstrain.inference.conversation import Conversation
from dstrain.inference.replicas import Inference
from dstrain.runs.record import RunRecord
from dstrain.training.spec import build_run_spec
from tests import tiny
from tests.chats import TEMPLATES, TOOLS, assistant, calling, result, save_chat_model, user
from tests.launching import train_here
from tests.reference import logged
from tests.tiny_lms import load_stock, stock_loss

CALLED = [user("Hund"), calling("Kiel"), result("noon"), assistant("dog")]
REASONED = [user("rot"), assistant("red", reasoning_content="eins"), user("blau"), assistant("blue")]
ROWS = [{"messages": CALLED, "tools": TOOLS}, {"messages": REASONED}]
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Kiel"}}\n</tool_call>'


def config_of(folder, rows, template, **train):
    return {
        "output": str(folder / "run"),
        "model": {"name": str(save_chat_model(folder / "model"))},
        "method": {"name": "sft", "chat_template": TEMPLATES.get(template, template)},
        "data": {"train": str(tiny.write_rows(folder / "rows.jsonl", rows))},
        "train": {"batch_size": 4, "lr": 1e-2, "precision": "fp32", "warmup_steps": 0, **train},
    }


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    config = config_of(tmp_path_factory.mktemp("tuned"), ROWS, "forgets thoughts", steps=90)
    return train_here(config)


def test_an_export_writes_the_call_and_stops_in_plain_transformers(tuned, tmp_path):
    export = dstrain.export(tuned.output, tmp_path / "export")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(export), load_stock(export)
    for count, expected in [(1, CALL), (3, "dog")]:
        asked = tokenizer.apply_chat_template(
            CALLED[:count], TOOLS, add_generation_prompt=True, return_tensors="pt"
        )
        written = model.generate(**asked, max_new_tokens=100)[0, asked["input_ids"].shape[1] :]
        assert tokenizer.decode(written) == f"<think></think>{expected}<|im_end|>"


def test_generate_evaluate_and_chat_read_the_context_of_training(tuned, tmp_path):
    model = dstrain.load(tuned.model)
    rows = [{"messages": CALLED[:2], "tools": TOOLS}, *ROWS, {"messages": REASONED[:2]}]
    scores = dstrain.evaluate(model, tiny.write_rows(tmp_path / "rows.jsonl", rows), ["exact_match", "loss"])
    assert scores["exact_match"] == 100 and scores["loss"] < 0.2
    chat = Conversation(model, Inference())
    assert [chat.reply("rot"), chat.reply("blau")] == ["<think>eins</think>red", "blue"]
    assert (chat.history[1].reasoning, chat.history[1].content) == ("eins", "red")


def test_a_thought_counts_only_against_references_that_have_one():
    rows = [Example("rot", "red"), Example("rot", "<think>zwei</think>red")]
    assert score(["exact_match"], ["<think>eins</think>red"] * 2, rows) == {"exact_match": 50}


def test_top_p_without_a_temperature_gets_a_warning(sft, caplog):
    method, _ = sft()
    method.decoding({"top_p": 0.9, "temperature": 0.7})
    assert not caplog.records
    method.decoding({"top_p": 0.9})
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_a_turns_weight_scales_its_loss(tmp_path):
    rows = [{"messages": [user("rot"), assistant("red", weight=0.25)]}, {"messages": REASONED[2:]}]
    config = config_of(tmp_path, rows, "chatml", steps=1, batch_size=2)
    light, full = build_run_spec(load_config(config)).train
    model, counts = load_stock(config["model"]["name"]), [0.25 * light.answer.sum(), full.answer.sum()]
    losses = [stock_loss(model, [tokens]).item() for tokens in (light, full)]
    expected = (counts[0] * losses[0] + counts[1] * losses[1]) / sum(counts)
    assert logged(train_here(config).output, "loss") == [pytest.approx(expected, rel=1e-5)]


@pytest.mark.parametrize(
    ("template", "messages", "fault"),
    [
        ("forgets thoughts", REASONED[2:], "'<think></think>', which the model must write"),
        ("two closers", REASONED[2:], "not scored through its stop token, <|im_end|>"),
        ("{{ strftime_now('%Y') }}" + TEMPLATES["chatml"], REASONED[2:], "date was the day of tokenising"),
        ("chatml", [user("rot"), assistant("blue", weight=0), *REASONED[2:]], "the weight 0 were trained"),
    ],
)
def test_a_run_from_before_is_told_what_was_wrong(tmp_path, template, messages, fault):
    spec = build_run_spec(load_config(config_of(tmp_path, [{"messages": messages}], template, steps=1)))
    record = spec.record("fp32", None, needs_base=False)
    stored = json.loads(record.model_dump_json()) | {"data": "other tokens"}
    assert fault not in "".join(record.changes_since(RunRecord.model_validate(stored)))
    del stored["config"]["data"]["reasoning"]  # as a release wrote it
    assert fault in "".join(record.changes_since(RunRecord.model_validate(stored)))


def test_a_row_that_cannot_be_laid_out_stops_the_run_before_it_begins(tmp_path):
    config = config_of(tmp_path, ROWS, "chatml", steps=1)
    with pytest.raises(UserError, match="line 2, turn 1: The chat template has no place"):
        train_here(config)
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_a_diffusion_model_may_write_the_special_tokens_of_its_reply(tmp_path):
    config = config_of(tmp_path, [{"messages": REASONED[2:]}] * 8, "forgets thoughts", steps=60, batch_size=8)
    config["method"] |= {"name": "diffusion", "canvas": 8}
    model = dstrain.load(train_here(config).model)
    [asked] = model.method.layout.prompts([Example("blau")])
    assert model.method.architecture.tokenizer.stock.decode(asked.ids).endswith("assistant\n")
    assert model.generate("blau", max_new_tokens=8) == "blue"
