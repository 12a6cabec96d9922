"""Damaged checkpoints and full disks cost a few steps, never the run."""

import errno
import os
import shutil
import subprocess

import pytest

import dstrain
from dstrain.checkpoint import writer
from dstrain.config.loading import load_config
from dstrain.runs.folder import RunFolder
from tests.launching import train_each, train_here
from tests.reference import logged

RUN = ("train.steps=6", "checkpoint.every_steps=2", "train.eps=1e-4")
SHARD = "rank-00001.safetensors"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated shard": (SHARD, lambda path: os.truncate(path, 5000), "has 5,000 bytes instead"),
    "missing shard": (SHARD, os.unlink, "is missing"),
    "flipped bit": (SHARD, flip_a_bit, "does not match its checksum"),
    "cut manifest": ("manifest.json", lambda path: os.truncate(path, 100), "cannot be parsed"),
    "missing manifest": ("manifest.json", os.unlink, "is missing"),
    "edited manifest": (
        "manifest.json",
        lambda path: path.write_text(path.read_text().replace('"updates": 4', '"updates": 5')),
        "does not match its checksum",
    ),
}


@pytest.fixture(scope="module")
def originals(make_config, tmp_path_factory):
    """An unbroken run, and one that two ranks left with checkpoints of steps 2 and 4."""
    root = tmp_path_factory.mktemp("damage")
    train_each(
        [make_config(root / "unbroken", *RUN), make_config(root / "stopped", *RUN, "train.stop_after=4")], 2
    )
    return root


@pytest.fixture
def run(originals, tmp_path):
    return RunFolder(shutil.copytree(originals / "stopped", tmp_path / "run"))


def assert_finishes_like_the_unbroken_run(outcome, originals):
    assert outcome.finished
    assert logged(outcome.output, "loss") == pytest.approx(logged(originals / "unbroken", "loss"), rel=1e-4)


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_named_kept_and_passed_over(run, make_config, originals, messages, kind):
    file, spoil, symptom = DAMAGE[kind]
    spoil(run.checkpoint(4) / file)
    found = dstrain.status(run.path, verify=True).checkpoints
    assert found[0].damage is None
    assert f"{file} {symptom}" in found[1].damage

    outcome = train_here(make_config(run.path, *RUN))
    told = messages()
    assert f"step-00000004 is damaged: {file} {symptom}" in told
    assert "Continuing from step 2" in told
    assert (run.damaged / "step-00000004/rank-00000.safetensors").is_file()
    assert_finishes_like_the_unbroken_run(outcome, originals)


def test_damage_that_one_rank_finds_turns_all_back(run, make_config, originals):
    flip_a_bit(run.checkpoint(4) / "rank-00000.safetensors")  # the second file, which rank 1 checks
    [outcome] = train_each([make_config(run.path, *RUN)], ranks=2)
    assert dstrain.status(run.path).set_aside == ["step-00000004"]
    assert_finishes_like_the_unbroken_run(outcome, originals)


def test_with_no_whole_checkpoint_the_run_stops_every_time(run, make_config):
    for step in (2, 4):
        flip_a_bit(run.checkpoint(step) / SHARD)
    for _ in range(2):
        with pytest.raises(dstrain.DstrainError, match="will not start the run over"):
            train_here(make_config(run.path, *RUN))
    assert logged(run.path, "step") == [1, 2, 3, 4]


def test_export_passes_over_damage_unless_that_step_is_asked_for(run, tmp_path, messages):
    flip_a_bit(run.checkpoint(4) / SHARD)
    with pytest.raises(dstrain.DstrainError, match="is damaged"):
        dstrain.export(run.path, tmp_path / "out", step=4)
    dstrain.export(run.path, tmp_path / "out")
    assert "Exporting step 2" in messages()


def test_what_a_killed_save_left_is_cleared(run, make_config, originals):
    shutil.copytree(run.checkpoint(4), run.checkpoints / ".step-00000006.0123abcd.partial")
    assert_finishes_like_the_unbroken_run(train_here(make_config(run.path, *RUN)), originals)
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["step-00000004", "step-00000006"]


def test_training_outlives_a_failed_save_and_reports_it(run, make_config, originals, monkeypatch, messages):
    write = writer.write_safetensors

    def fail_at_step_5(path, *arguments):
        if "step-00000005" in str(path):
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        return write(path, *arguments)

    monkeypatch.setattr(writer, "write_safetensors", fail_at_step_5)
    outcome = train_here(make_config(run.path, *RUN, "checkpoint.every_steps=1"))
    assert "Step 5 could not be saved" in messages()
    assert run.checkpoint_steps() == [4, 6]
    assert_finishes_like_the_unbroken_run(outcome, originals)


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 4 MB."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small file system needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("free_bytes", [0, 60_000])
def test_a_full_disk_leaves_earlier_checkpoints_whole(small_disk, make_config, originals, free_bytes):
    run = RunFolder(shutil.copytree(originals / "stopped", small_disk / "run"))
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - free_bytes))
    config = load_config(make_config(run.path, *RUN), ["checkpoint.keep=1"])
    with pytest.raises(dstrain.DstrainError, match="No space left on device"):
        train_here(config)
    assert [(found.step, found.damage) for found in dstrain.status(run.path, verify=True).checkpoints] == [
        (2, None),
        (4, None),
    ]
    assert len(list(run.checkpoints.iterdir())) == 2

    (small_disk / "filler").unlink()
    assert_finishes_like_the_unbroken_run(train_here(config), originals)
