"""An expert that is out of date is refused, or made again."""

import shutil
from pathlib import Path

import pytest

import dstrain
from dstrain.config.loading import load_config
from dstrain.errors import UserError
from dstrain.experts.library import open_library
from dstrain.experts.specs import ExpertSpecs
from dstrain.runs.folder import RunFolder
from tests import tiny
from tests.experts.samples import ANIMALS, COLOURS, NUMBERS, TASKS, contents, fill_here, rows_of

ONE = f"experts.only={ANIMALS}"


def weights(folder):
    return Path(folder, "adapter_model.safetensors").read_bytes()


@pytest.fixture
def config(configure, copy):
    """The config that filled `copy`."""
    return load_config(configure(), [f"output={copy.path}"])


@pytest.mark.parametrize(
    ("setting", "change"),
    [
        ("train.lr=0.5", "train.lr: 0.03 -> 0.5"),
        ("train.steps=4", "train.steps: 3 -> 4"),
        ("train.steps=2", "train.steps: 3 -> 2"),
        ("train.batch_size=2", "train.batch_size: 4 -> 2"),
        ("train.precision=bf16", "train.precision: fp32 -> bf16"),
        ("model.dropout=null", "model.dropout: 0.0 -> None"),
        ("model.adapter.reduction=32", "model.adapter.reduction: 4 -> 32"),
        ("model.adapter=null", "model.adapter: bottleneck -> None"),
        ("model.adapter={kind: lora}", "model.adapter.kind: bottleneck -> lora"),
        ("method.neftune_alpha=5", "method.neftune_alpha: 0.0 -> 5.0"),
        ("experts.max_examples=5", "with other tokens"),
        ("experts.keys=2", "experts.keys: 6 -> 2"),
    ],
)
def test_a_change_is_refused_by_name_unless_it_is_accepted(config, setting, change):
    specs = ExpertSpecs(load_config(config, [setting]))
    with pytest.raises(UserError, match=f"(?s){change}.*Also out of date .2.: 'animals', 'numbers'"):
        specs.pending(accept_changes=False)
    assert specs.pending(accept_changes=True) == [COLOURS, ANIMALS, NUMBERS]


def test_what_leaves_the_weights_alone_is_no_change(config, lm, rows, tmp_path):
    moved = shutil.copytree(lm("t5"), tmp_path / "moved"), shutil.copy(rows, tmp_path / "moved.jsonl")
    free = ["train.micro_batch_tokens=64", "checkpoint.keep=5", "train.precision=auto", "experts.keys=50"]
    free += [f"model.name={moved[0]}", f"data.train={moved[1]}"]
    assert ExpertSpecs(load_config(config, free)).pending(accept_changes=False) == []


def test_another_base_is_refused_though_no_expert_is_missing(config, lm):
    with pytest.raises(UserError, match="another base model"):
        ExpertSpecs(load_config(config, [f"model.name={lm('flan')}"])).pending(accept_changes=True)


def test_the_old_expert_stays_until_the_new_one_is_whole(config, configure, copy, tmp_path):
    rows = rows_of(*TASKS)
    rows[-1]["response"] = "zebra"
    other = f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}"
    before = contents(copy.path / "experts")
    with pytest.raises(UserError, match=r"(?s)expert 'animals'.*other tokens"):
        fill_here(config, other)
    assert fill_here(config, other, "train.stop_after=2", accept_changes=True).unfinished == [ANIMALS]
    assert contents(copy.path / "experts") == before
    with pytest.raises(UserError, match="other tokens"):
        fill_here(config, other)

    outcome = fill_here(config, other, accept_changes=True)
    assert (outcome.trained, outcome.skipped) == ([ANIMALS], [COLOURS, NUMBERS])
    assert copy.run(ANIMALS).starts.read_text().count("\n") == 2  # it went on from step 2
    fresh = open_library(fill_here(configure(), other, ONE).library)
    assert weights(copy.folder(ANIMALS)) == weights(fresh.folder(ANIMALS))
    assert fill_here(config, other).trained == []


def test_other_prompts_for_the_keys_renew_only_the_keys(config, copy, tmp_path):
    rows = [row | {"choices": [row["response"], "zebra"]} for row in rows_of(*TASKS)]
    other = ONE, f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}"
    with pytest.raises(UserError, match="retrieval keys"):
        fill_here(config, *other)
    keys, run = copy.keys(ANIMALS), contents(copy.run(ANIMALS).path)
    fill_here(config, *other, accept_changes=True)
    assert (copy.keys(ANIMALS) != keys).any()
    assert contents(copy.run(ANIMALS).path) == run
    assert fill_here(config, *other).skipped == [ANIMALS]


def test_kept_checkpoints_outlive_the_setting_and_the_expert(configure, tmp_path):
    config = configure("bottleneck", "t5", ONE)
    fill_here(config, "checkpoint.keep_every=2", "train.stop_after=2")
    library = open_library(fill_here(config).library)
    run, first = library.run(ANIMALS), weights(library.folder(ANIMALS))
    assert run.checkpoint_steps() == [2, 3]

    assert fill_here(config, "train.lr=0.1", accept_changes=True).trained == [ANIMALS]
    earlier = RunFolder(run.path / "earlier/1")
    assert (run.checkpoint_steps(), earlier.checkpoint_steps()) == ([], [2, 3])
    assert (
        weights(dstrain.export(earlier.path, tmp_path / "first")) == first != weights(library.folder(ANIMALS))
    )


def test_a_finished_run_with_other_settings_is_not_taken_for_the_expert(configure):
    config = configure("bottleneck", "t5", ONE, "checkpoint.keep_every=3")
    folder = open_library(fill_here(config).library).folder(ANIMALS)
    first = weights(folder)
    shutil.rmtree(folder)
    fill_here(config, "train.lr=0.1", accept_changes=True)
    assert weights(folder) != first


def test_an_added_expert_is_replaced_only_on_request(config, copy, library, rows):
    retrained = library().folder(NUMBERS)
    with pytest.raises(UserError, match="--replace"):
        dstrain.add_expert(copy.path, retrained, rows, name=ANIMALS)
    dstrain.add_expert(copy.path, retrained, rows, name=ANIMALS, replace=True)
    assert (weights(copy.folder(ANIMALS)), len(copy.keys(ANIMALS))) == (weights(retrained), 18)
    assert fill_here(config, ONE, "train.lr=0.5", accept_changes=True).skipped == [ANIMALS]
