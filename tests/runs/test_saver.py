"""When checkpoints are written, and which stay."""

import os
import threading

import pytest
import torch

import dstrain
from dstrain.checkpoint import writer
from dstrain.runs.folder import RunFolder
from dstrain.training.reporter import MainReporter
from tests.launching import train_here
from tests.reference import logged, saved_tensors

DIVERGING = "method.name=tests.training.methods:Diverging"


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ([], [7]),
        (["checkpoint.every_steps=2"], [6, 7]),
        (["checkpoint.every_steps=2", "checkpoint.keep=1", "checkpoint.keep_every=3"], [3, 6, 7]),
        (["checkpoint.every_minutes=1e-9", "checkpoint.keep=3"], [5, 6, 7]),
    ],
)
def test_the_right_checkpoints_stay(make_config, tmp_path, settings, kept):
    train_here(make_config(tmp_path, "train.steps=7", *settings))
    assert RunFolder(tmp_path).checkpoint_steps() == kept
    files = {path.name for path in RunFolder(tmp_path).checkpoint(7).iterdir()}
    assert files == {"manifest.json", "rank-00000.safetensors", "extras.safetensors"}


def test_pruning_goes_by_step_and_not_by_file_time(make_config, tmp_path):
    config = make_config(tmp_path, "checkpoint.every_steps=1")
    train_here(config, "train.stop_after=3")
    os.utime(RunFolder(tmp_path).checkpoint(3), (0, 0))
    train_here(config)
    assert RunFolder(tmp_path).checkpoint_steps() == [3, 4]


def test_the_best_checkpoint_stays_across_a_resume(make_config, pairs, tmp_path):
    validation = (f"data.valid={pairs / 'valid.jsonl'}", "validation.every_steps=1", "validation.samples=0")
    keeping = ("checkpoint.keep=1", "checkpoint.keep_best=true")
    # The rate climbs until it does harm, so the best step is an early one.
    config = make_config(
        tmp_path, *validation, *keeping, "train.steps=8", "train.warmup_steps=8", "train.lr=1"
    )
    train_here(config, "train.stop_after=6")
    train_here(config)
    losses = logged(tmp_path, "valid_loss")
    best = losses.index(min(losses)) + 1
    assert best < 6
    assert RunFolder(tmp_path).checkpoint_steps() == [best, 8]


def test_training_goes_on_during_a_write_and_does_not_change_what_is_written(
    make_config, tmp_path, monkeypatch
):
    train_here(make_config(tmp_path / "stopped", "train.stop_after=2"))
    last_step_taken, report, write = threading.Event(), MainReporter.step, writer.write_safetensors

    def reporting(self, metrics):
        report(self, metrics)
        if metrics["step"] == 4:
            last_step_taken.set()

    def writing_late(*arguments):
        assert last_step_taken.wait(120), "training waited for the write"
        return write(*arguments)

    monkeypatch.setattr(MainReporter, "step", reporting)
    monkeypatch.setattr(writer, "write_safetensors", writing_late)
    train_here(make_config(tmp_path / "run", "checkpoint.every_steps=2"))
    for kind in ("weight", "exp_avg"):
        expected = saved_tensors(tmp_path / "stopped", kind)
        torch.testing.assert_close(saved_tensors(tmp_path / "run", kind, step=2), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["zero3", "zero3_offload"])
def test_a_step_that_is_not_finite_is_skipped_and_logged(make_config, tmp_path, messages, name):
    saving = ("checkpoint.every_steps=1", "checkpoint.keep=4", f"deepspeed={name}")
    assert train_here(make_config(tmp_path, DIVERGING, "method.bad_steps=[1, 3]", *saving)).finished
    assert logged(tmp_path, "skipped") == [True, None, True, None]
    assert "Step 3 was skipped" in messages()
    torch.testing.assert_close(
        saved_tensors(tmp_path, step=3), saved_tensors(tmp_path, step=2), rtol=0, atol=0
    )
    assert all(tensor.isfinite().all() for tensor in saved_tensors(tmp_path).values())


def test_several_such_steps_stop_the_run_and_spoil_nothing(make_config, tmp_path):
    settings = ("method.bad_steps=[2, 3]", "train.max_skipped_steps=2", "checkpoint.every_steps=1")
    with pytest.raises(dstrain.DstrainError, match="not finite for 2 steps in a row"):
        train_here(make_config(tmp_path, DIVERGING, *settings))
    assert all(tensor.isfinite().all() for tensor in saved_tensors(tmp_path, "exp_avg_sq").values())


def test_a_folder_with_somebody_elses_files_is_left_alone(make_config, tmp_path):
    (tmp_path / "config.yaml").write_text("# mine")
    with pytest.raises(dstrain.UserError, match="is not a dstrain run"):
        train_here(make_config(tmp_path))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["# mine"]
