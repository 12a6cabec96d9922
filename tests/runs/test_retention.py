"""A change of settings deletes nothing that the earlier settings asked to keep."""

import shutil

import pytest

from dstrain.runs.folder import RunFolder
from tests import tiny
from tests.launching import train_here
from tests.reference import logged

STOP = 6


@pytest.fixture(scope="module")
def stopped(make_config, pairs, tmp_path_factory):
    """A run whose rate climbs until it does harm, so that its best step is an early one."""
    output = tmp_path_factory.mktemp("best")
    validation = f"data.valid={pairs / 'valid.jsonl'}", "validation={every_steps: 1, samples: 0}"
    schedule = "train.steps=9", "train.warmup_steps=8", "train.lr=1", f"train.stop_after={STOP}"
    train_here(make_config(output, *validation, *schedule, "checkpoint={keep: 1, keep_best: true}"))
    return output


@pytest.fixture
def run(stopped, tmp_path):
    return RunFolder(shutil.copytree(stopped, tmp_path / "run"))


def resume(run, *overrides):
    train_here(run.config, f"output={run.path}", "train.stop_after=null", *overrides, accept_changes=True)


def best_of(run, steps):
    return min(steps, key=lambda step: logged(run.path, "valid_loss")[step - 1])


@pytest.mark.parametrize(
    "change",
    ["data.valid=ROWS", "validation.max_examples=3", "train.seed=7", "method.length_weight=0.01"],
)
def test_each_way_of_validating_keeps_its_own_best(run, tmp_path, change):
    rows = tiny.write_rows(tmp_path / "valid.jsonl", tiny.make_rows(6, seed=1))
    resume(run, change.replace("ROWS", str(rows)))
    assert run.checkpoint_steps() == sorted({best_of(run, range(1, STOP + 1)), best_of(run, [7, 8, 9]), 9})


def test_the_best_stays_when_the_search_for_it_ends(run):
    resume(run, "checkpoint.keep_best=false", "train.stop_after=7")
    resume(run)
    assert run.checkpoint_steps() == [best_of(run, range(1, STOP + 1)), 9]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_best_checkpoint_that_is_lost_need_not_be_beaten(run, is_damaged):
    best = run.checkpoint(best_of(run, range(1, STOP + 1)))
    (best / "rank-00000.safetensors").write_text("") if is_damaged else shutil.rmtree(best)
    resume(run, "train.lr=0.01")
    assert best_of(run, [6, 7, 8, 9]) in run.checkpoint_steps()
    assert not best.exists()


def test_multiples_stay_whenever_they_were_asked_for(make_config, tmp_path):
    config = make_config(tmp_path, "train.steps=12", "checkpoint.every_steps=1")
    train_here(config, "train.stop_after=4", "checkpoint.keep_every=2")
    train_here(config, "train.stop_after=5", "checkpoint.keep_every=3")  # step 3 was saved before
    train_here(config, "train.stop_after=8")
    (RunFolder(tmp_path).checkpoint(7) / "keep").touch()
    train_here(config, "checkpoint.keep=1")
    assert RunFolder(tmp_path).checkpoint_steps() == [2, 3, 4, 7, 12]
