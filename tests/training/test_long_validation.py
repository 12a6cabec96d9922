"""A validation never stands between a step and its checkpoint, and one that was cut short is made up."""

import signal
from functools import partial

import pytest

import dstrain
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import read_jsonl
from dstrain.training import loop
from dstrain.training.reporter import MainReporter
from tests.cluster import faults, phases
from tests.cluster.processes import wait_for
from tests.launching import only_rank, train_here
from tests.training.test_resume import timeless

VALIDATION = "validation={every_steps: 2, samples: 1}", "checkpoint={keep: 1, keep_best: true}"


@pytest.fixture(scope="module")
def configure(make_config, pairs):
    return lambda output, *more: make_config(
        output, f"data.valid={pairs / 'valid.jsonl'}", *VALIDATION, *more
    )


@pytest.fixture(scope="module")
def assert_as_unbroken(configure, tmp_path_factory):
    train_here(configure(unbroken := tmp_path_factory.mktemp("unbroken")))

    def check(run):
        assert timeless(run) == timeless(unbroken)
        assert read_jsonl(run / "samples.jsonl") == read_jsonl(unbroken / "samples.jsonl")
        assert dstrain.status(run).checkpoints == dstrain.status(unbroken).checkpoints
        assert dstrain.status(run).state == "finished"

    return check


@pytest.fixture
def warn(monkeypatch):
    monkeypatch.setattr(only_rank().signals, "received", set())
    return partial(only_rank().signals.received.add, signal.SIGUSR2)


def in_validation(monkeypatch, run, step, act):
    def validating(*arguments, validate=loop.validate):
        if len(read_jsonl(run / "metrics.jsonl")) == step:
            act()
        return validate(*arguments)

    monkeypatch.setattr(loop, "validate", validating)


def test_a_warning_saves_the_step_while_its_validation_goes_on(
    configure, assert_as_unbroken, warn, tmp_path, monkeypatch
):
    def outlast_the_save():
        warn()
        wait_for(RunFolder(tmp_path).checkpoint(2).exists)

    in_validation(monkeypatch, tmp_path, 2, outlast_the_save)
    outcome = train_here(configure(tmp_path))
    assert (outcome.step, outcome.signal) == (2, signal.SIGUSR2)
    monkeypatch.undo()
    train_here(configure(tmp_path))
    assert_as_unbroken(tmp_path)


def test_a_warning_before_the_validation_leaves_it_to_the_resume(
    configure, assert_as_unbroken, warn, tmp_path, monkeypatch
):
    report = MainReporter.step
    monkeypatch.setattr(MainReporter, "step", lambda *arguments: (report(*arguments), warn()))
    assert train_here(configure(tmp_path)).step == 2
    assert "valid_loss" not in read_jsonl(tmp_path / "metrics.jsonl")[-1]
    monkeypatch.undo()
    train_here(configure(tmp_path))
    assert_as_unbroken(tmp_path)


def test_a_last_validation_that_fails_loses_no_step(configure, assert_as_unbroken, tmp_path, monkeypatch):
    def fail():
        raise MemoryError

    in_validation(monkeypatch, tmp_path, 4, fail)
    with pytest.raises(MemoryError):
        train_here(configure(tmp_path))
    assert RunFolder(tmp_path).checkpoint_steps()[-1] == 4
    monkeypatch.undo()
    train_here(configure(tmp_path))
    assert_as_unbroken(tmp_path)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_warning_that_reaches_one_rank_stops_all_at_that_step(configure, tmp_path, monkeypatch, rank):
    monkeypatch.chdir(tmp_path)
    config = configure("run", phases.METHOD, "validation.at_start=false", "checkpoint.keep_best=false")
    monkeypatch.setenv(*faults.plan("validating", "SIGUSR1", rank).popitem())
    outcome = dstrain.train(config, ranks=2)
    assert (outcome.step, outcome.signal) == (2, signal.SIGUSR1)
    [saved] = dstrain.status("run", verify=True).checkpoints
    assert (saved.damage, saved.valid_loss) == (None, timeless(tmp_path / "run")[-1]["valid_loss"])
