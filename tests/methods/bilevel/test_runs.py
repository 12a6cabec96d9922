"""Whole runs: resuming, what is exported, and the settings."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import dstrain
from dstrain.config.loading import load_config
from dstrain.errors import UserError
from dstrain.runs.jsonl import read_jsonl
from dstrain.training.spec import build_run_spec
from tests import tiny
from tests.launching import train_each, train_here
from tests.tiny_lms import load_stock

LONGER = (
    "deepspeed=zero3",
    "train.steps=4",
    "method.inner_steps=2",
    "model.dropout=0.1",
    "method.instruction_lr=0.05",
)
RESUMED = [("embedder ic", "fp32"), ("extractor ic", "fp32"), ("embedder dp", "bf16")]


def journal(config):
    return [line | {"tokens_per_s": 0} for line in read_jsonl(Path(config.output) / "metrics.jsonl")]


def exported(config, name):
    return Path(config.output) / "model" / name


def learned(config):
    return load_file(exported(config, "learned/instructions.safetensors"))


def described(config):
    return json.loads(exported(config, "learned/instructions.json").read_text())


@pytest.fixture(scope="module")
def twice(configure):
    """Each run unbroken, and stopped between two outer steps, on two ranks."""
    pairs = {
        (variant, precision): [
            configure("t5", variant, *LONGER, f"train.precision={precision}") for _ in "ab"
        ]
        for variant, precision in RESUMED
    }
    stop = ["train.stop_after=3"]
    train_each([run for a, b in pairs.values() for run in (a, load_config(b, stop), b)], ranks=2)
    return pairs


@pytest.mark.parametrize("case", RESUMED, ids=" ".join)
def test_a_resume_between_two_outer_steps_is_bit_identical(twice, case):
    unbroken, resumed = twice[case]
    assert [line["step"] for line in journal(resumed) if line.get("hypergrad_norm")] == [2, 4]
    assert journal(resumed) == journal(unbroken)
    for name in ("model.safetensors", "learned/instructions.safetensors", "learned/instructions.json"):
        assert exported(resumed, name).read_bytes() == exported(unbroken, name).read_bytes()


def test_the_export_is_a_plain_model_with_the_chosen_exemplars_beside_it(twice, tasks):
    config = twice["extractor ic", "fp32"][0]
    stock = load_stock(exported(config, ""))
    assert not load_file(exported(config, "model.safetensors")).keys() - stock.state_dict().keys()
    about = described(config)
    assert (about["format_version"], about["tasks"]) == (1, ["task1_a", "task2_b"])
    assert list(about["candidates"]) == ["task1_a", "task2_b"]
    for task, candidates in about["candidates"].items():
        inputs = [row["input"] for row in json.loads((tasks / f"tasks/{task}.json").read_text())["Instances"]]
        assert {row["input"] for row in candidates} < set(inputs)
        assert sum(row["share"] for row in candidates) == pytest.approx(1)
    tasks_of_step = [about["tasks"][example.task] for example in build_run_spec(config).step_source(2)]
    assert [choice.partition(": ")[0] for choice in journal(config)[1]["chosen"]] == tasks_of_step


def test_unseen_tasks_are_scored_by_category_without_the_learned_instruction(twice, tasks, tmp_path):
    def answers(model, **options):
        scores = dstrain.evaluate(model, tasks, ["rouge_l", "loss"], per_category=True, **options)
        assert list(scores["categories"]) == ["Unseen"]
        return scores

    config = twice["embedder ic", "fp32"][0]
    zero_shot = answers(config.output)
    assert answers(config.output, instructions={"definition": False, "positives": 1}) != zero_shot
    exported(config, "learned").rename(tmp_path / "learned")
    assert answers(config.output) == zero_shot


def test_the_first_outer_step_moves_the_instruction_by_its_rate_unless_it_is_frozen(configure):
    moved, frozen = configure("llama", "embedder ic"), configure("llama", "embedder ic", "method.freeze=true")
    for config in (moved, frozen):
        train_here(config)
    change = learned(moved)["converter.weight"] - learned(frozen)["converter.weight"]
    assert float(change.abs().median()) == pytest.approx(1e-6, rel=0.05), "Adam's epsilon must not damp it"
    assert "outer_loss" not in journal(frozen)[0]


def test_a_diverging_series_is_explained_and_moves_nothing(configure, messages):
    diverging = configure("llama", "embedder dp", "method.neumann_gamma=1000", "method.neumann_steps=2")
    frozen = configure("llama", "embedder dp", "method.freeze=true")
    for config in (diverging, frozen):
        train_here(config)
    assert "lower it from 1000" in messages()
    assert journal(diverging)[0]["neumann_diverged"]
    assert journal(diverging)[0]["loss"] == journal(frozen)[0]["loss"]
    torch.testing.assert_close(learned(diverging), learned(frozen), rtol=0, atol=0)


def test_a_blank_can_be_offered(configure):
    config = configure("t5", "extractor ic", "method.offer_blank=true", "model.trim_vocab=true")
    train_here(config)
    [line], offers = journal(config), described(config)["candidates"]
    assert [[row["input"] for row in candidates].count("") for candidates in offers.values()] == [1, 1]
    chosen = [offers[task][int(slot)]["input"] for task, slot in (c.split(": ") for c in line["chosen"])]
    assert line["blank_share"] == pytest.approx(chosen.count("") / 3)


def test_without_padding_the_model_reads_the_chosen_exemplar_alone(configure):
    spec = build_run_spec(configure("llama", "extractor dp", "method.attend_padding=false"))
    extractor, examples = (
        spec.method.draw_instruction(16),
        [spec.train[i] for i in range(len(spec.train))],
    )
    with torch.no_grad():
        filled, _ = extractor.fill(None, examples, extractor(examples))
    for before, after in zip(examples, filled, strict=True):
        shown = spec.train.candidates[before.task].shown[int(before.own == 0)]
        assert after.ids[after.prefix].tolist() == shown, "the first candidate that is not the example itself"
        assert after.ids[after.prefix.stop :].tolist() == before.ids[before.prefix.stop :].tolist()


def test_any_rows_with_a_task_will_do(configure, tmp_path):
    rows = [row | {"task": f"task {number % 3}"} for number, row in enumerate(tiny.make_rows(18))]
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    train_here(config := configure("t5", "extractor dp", f"data.train={file}", "method.meta_test=random"))
    assert len(described(config)["tasks"]) == 2
    assert journal(config)[0]["hypergrad_norm"] > 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("method.meta_test=[Colors]", "Did you mean 'Colours'"),
        ("method.meta_test=[Colours, Animals, Text Matching]", "leave no task to train on"),
        ("method.prefix_length=150", "has positions for 160"),
        ("method.offer_blank=true", "offer_blank needs"),
        ("data.train={pairs}/train.jsonl", "rows without a `task`"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(configure, pairs, setting, message):
    with pytest.raises(UserError, match=message):
        build_run_spec(configure("llama", "embedder dp", setting.format(pairs=pairs)))
