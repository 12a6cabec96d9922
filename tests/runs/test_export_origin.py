"""A run loads as its latest checkpoint, whatever its `model` folder holds."""

import json
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import dstrain
from dstrain.runs.export_origin import export_is_current
from dstrain.runs.folder import RunFolder
from tests.launching import train_here
from tests.reference import saved_tensors
from tests.release import record
from tests.release.test_release import root  # noqa: F401


@pytest.fixture(scope="module")
def runs(make_config, tmp_path_factory):
    """Two finished runs of the same steps, at different rates."""
    folder = tmp_path_factory.mktemp("origins")
    for name, rate in (("first", 0.01), ("second", 0.02)):
        train_here(make_config(folder / name, "checkpoint.every_steps=2", f"train.lr={rate}"))
    return folder


@pytest.fixture
def run(runs, tmp_path):
    return RunFolder(shutil.copytree(runs / "first", tmp_path / "run"))


def assert_loads(run, weights):
    torch.testing.assert_close(dstrain.load(run.path).network.weights(), weights, rtol=0, atol=0)


def overwrite_last_step(run, runs):
    shutil.copytree(RunFolder(runs / "second").checkpoint(4), run.checkpoint(4), dirs_exist_ok=True)


def test_an_export_of_other_weights_at_the_same_step_is_passed_over(run, runs, messages):
    dstrain.load(run.model)
    assert export_is_current(run) and not messages()
    overwrite_last_step(run, runs)
    assert_loads(run, saved_tensors(runs / "second"))
    dstrain.load(run.model)
    assert "is not from its run's latest checkpoint" in messages()


def test_a_run_that_is_trained_to_its_end_again_exports_again(run, runs):
    shutil.rmtree(run.checkpoint(4))
    assert (dstrain.status(run.path).state, dstrain.status(run.path).model) == ("stopped", None)
    train_here(run.config, f"output={run.path}", "train.lr=0.5", accept_changes=True)
    new, old = saved_tensors(run.path), saved_tensors(runs / "first")
    assert not all(new[name].equal(old[name]) for name in new)
    assert_loads(run, new)
    torch.testing.assert_close(dstrain.load(run.model).network.weights(), new, rtol=0, atol=0)
    assert dstrain.status(run.path).state == "finished"


def test_a_run_that_was_rolled_back_gives_its_checkpoint(run):
    shutil.rmtree(run.checkpoint(4))
    assert_loads(run, saved_tensors(run.path, step=2))


def test_a_run_without_checkpoints_gives_its_export(run, runs):
    shutil.rmtree(run.checkpoints)
    assert_loads(run, saved_tensors(runs / "first"))


@pytest.mark.parametrize("file", ["manifest.json", "rank-00000.safetensors"])
@pytest.mark.parametrize("overwritten", [False, True])
def test_only_its_own_export_stands_for_a_damaged_checkpoint(run, runs, file, overwritten):
    if overwritten:
        overwrite_last_step(run, runs)
    (run.checkpoint(4) / file).write_text("{")
    assert_loads(run, saved_tensors(runs / "first", step=2 if overwritten else 4))


@pytest.mark.parametrize("name", record.EXPORTED)
def test_an_export_that_records_only_its_step(root, name):  # noqa: F811
    run, config = RunFolder(root / "runs" / name), record.config_of(name, root, root / "runs" / name)
    shutil.copytree(root / "exports" / name, run.model)
    assert export_is_current(run)  # it is later than the checkpoint
    info = json.loads((run.model / "dstrain.json").read_text())
    (run.model / "dstrain.json").write_text(json.dumps(info | {"step": record.SAVED_STEP}))
    assert not export_is_current(run)  # it has the checkpoint's step, but other weights
    for file in dstrain.export(run.path, root / "own", base=config["model"]["name"]).glob("*.safetensors"):
        halved = {key: value.bfloat16() for key, value in safetensors.torch.load_file(file).items()}
        safetensors.torch.save_file(halved, run.model / file.name)
    assert export_is_current(run)
    (run.model / "dstrain.json").write_text(json.dumps(info))
    train_here(config, "train.stop_after=4")
    assert not export_is_current(run)  # it is of a later step, but the checkpoint is newer


def test_asking_needs_no_torch(run):
    code = (
        "import sys; from dstrain.runs.export_origin import *;"
        f"assert export_is_current(RunFolder(Path('{run.path}'))) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
