"""Filling a library."""

import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import dstrain
from dstrain.config.loading import load_config
from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from dstrain.errors import UserError
from dstrain.experts import trainer
from dstrain.experts.library import open_library
from dstrain.experts.specs import ExpertSpecs
from dstrain.runs.jsonl import read_jsonl
from tests import tiny
from tests.experts.samples import ANIMALS, COLOURS, NUMBERS, TASKS, contents, fill_here, rows_of
from tests.launching import train_here


def losses(library, name):
    return [line["loss"] for line in read_jsonl(library.run(name).metrics)]


@pytest.mark.parametrize("kind", ["bottleneck", "lora", "full"])
def test_the_last_expert_on_a_shared_engine_is_what_a_run_of_its_own_gives(
    library, configure, kind, tmp_path
):
    alone = tiny.write_rows(tmp_path / "rows.jsonl", rows_of(NUMBERS))
    outcome = train_here(configure(kind), "experts=null", f"data.train={alone}")
    file = "model.safetensors" if kind == "full" else "adapter_model.safetensors"
    assert [expert.name for expert in library(kind).experts()] == [COLOURS, ANIMALS, NUMBERS]
    expert = load_file(library(kind).folder(NUMBERS) / file)
    torch.testing.assert_close(expert, load_file(f"{outcome.model}/{file}"), rtol=0, atol=0)


def test_two_ranks_fill_the_same_library(library, configure):
    cases = [("bottleneck", "t5"), ("bottleneck", "llama"), ("full", "t5")]
    sharded = ("deepspeed=tests/engine/nothing_gathered.json", "train.gradient_checkpointing=true")
    configs = [configure(*case, *sharded).anchored().model_dump(mode="json") for case in cases]
    outcomes = run_job(Job("tests.experts.samples:on_each_rank", {"configs": configs}), 2)
    for case, outcome in zip(cases, outcomes, strict=True):
        for name in TASKS:
            expected = losses(library(*case), name)
            assert len(expected) == 3
            assert losses(open_library(outcome["library"]), name) == pytest.approx(expected, rel=1e-4)


def test_finished_experts_are_skipped_and_a_broken_one_goes_on(library, configure):
    config = configure()
    fill_here(config, f"experts.only={ANIMALS}")
    assert fill_here(config, f"experts.only={NUMBERS}", "train.stop_after=2").unfinished == [NUMBERS]
    growing = open_library(config.output)
    assert growing.unfinished() == [NUMBERS]
    before = contents(growing.folder(ANIMALS))

    with mock.patch.object(trainer, "load_train_module", wraps=trainer.load_train_module) as load:
        outcome = fill_here(config)
    assert (outcome.skipped, outcome.trained, load.call_count) == (
        [ANIMALS],
        [COLOURS, NUMBERS],
        1,
    )
    assert [start["step"] for start in read_jsonl(growing.run(NUMBERS).starts)] == [0, 2]
    assert contents(growing.folder(ANIMALS)) == before
    for name in TASKS:
        weights = [
            (each.folder(name) / "adapter_model.safetensors").read_bytes() for each in (growing, library())
        ]
        assert weights[0] == weights[1]
    assert {path.parent for path in growing.path.rglob("expert.json")} == set(growing.path.glob("experts/*"))


def test_a_stride_gives_several_experts_to_one_task(configure):
    config = configure("bottleneck", "t5", "train.steps=1")
    assert fill_here(config, index=0).trained == [COLOURS]
    first, second = (fill_here(config, index=index, stride=2) for index in (0, 1))
    assert (first.skipped, first.trained, second.skipped, second.trained) == (
        [COLOURS],
        [NUMBERS],
        [],
        [ANIMALS],
    )
    with pytest.raises(UserError, match="needs an --index"):
        dstrain.train_experts(config, stride=2)


def test_data_set_experts_are_grouped_by_a_field_and_capped(configure, tmp_path):
    rows = [row | {"set": "pets" if row["task"] == ANIMALS else "rest"} for row in rows_of(*TASKS)]
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    grouped = (f"data.train={file}", "experts.group_by=set", "experts.max_examples=8")
    specs = ExpertSpecs(load_config(configure(), grouped))
    assert {name: len(specs.spec(name).train) for name in specs.names} == {"pets": 6, "rest": 8}


def test_another_base_is_refused(library, configure, lm, tmp_path):
    copy = shutil.copytree(library().path, tmp_path / "library")
    with pytest.raises(UserError, match="another base model"):
        fill_here(configure(), f"output={copy}", f"model.name={lm('flan')}")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("experts.only=animal", "Did you mean 'animals'"),
        ("data.train={pairs}/train.jsonl", "has no `task`"),
        ("model.trim_vocab=true", "trim_vocab must be false"),
    ],
)
def test_what_cannot_work_is_refused(configure, pairs, setting, message):
    with pytest.raises(UserError, match=message):
        ExpertSpecs(load_config(configure(), [setting.format(pairs=pairs)]))


def test_train_points_to_the_right_command(configure):
    with pytest.raises(UserError, match="dstrain experts train"):
        dstrain.train(configure())
