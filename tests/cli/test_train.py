"""The main job from the command line, as a user runs it."""

import json
import os
import subprocess
import sys

import pytest

from dstrain.config.loading import dump_config
from dstrain.runs.jsonl import read_jsonl
from tests.launching import dstrain


@pytest.fixture(scope="module")
def folder(make_config, pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    config = make_config(
        "run", f"data.valid={pairs / 'valid.jsonl'}", "validation.at_start=true", "data.max_length=24"
    )
    (folder / "config.yaml").write_text(dump_config(config))
    return folder


@pytest.fixture(scope="module")
def trained(folder):
    environment = os.environ | {"TORCH_EXTENSIONS_DIR": str(folder / "builds")}
    return dstrain("train", "config.yaml", "train.steps=3", "--ranks", 2, cwd=folder, env=environment)


def test_nothing_is_compiled_so_no_build_lock_can_be_left(trained, folder):
    assert trained.returncode == 0
    assert not (folder / "builds").exists()


def test_the_result_goes_to_stdout_and_only_dstrain_speaks(trained, folder):
    assert (trained.returncode, trained.stdout) == (0, f"{folder / 'run/model'}\n")
    assert trained.stderr.count("step 3/3  loss") == 1
    assert "at step 0)" in trained.stderr
    assert not any(noise in trained.stderr for noise in ("Warning", "WARNING", "[INFO]", "\x1b", "\r"))
    assert {path.name for path in (folder / "run/logs").iterdir()} == {"rank-0.log", "rank-1.log"}


def test_the_run_folder_has_a_line_a_step_and_the_samples(trained, folder):
    lines = read_jsonl(folder / "run/metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert all(
        line[key] > 0 for line in lines for key in ("loss", "lr", "grad_norm", "tokens", "tokens_per_s")
    )
    validations = read_jsonl(folder / "run/samples.jsonl")
    assert [(line["step"], len(line["samples"])) for line in validations] == [(0, 4), (3, 4)]
    assert validations[1]["valid_loss"] == lines[2]["valid_loss"] < validations[0]["valid_loss"]


def test_status(trained, folder):
    shown = dstrain("status", "run", "--verify", cwd=folder)
    assert shown.returncode == 0
    assert shown.stdout.startswith("Finished at step 3 of 3")
    assert "step-00000003  2 ranks" in shown.stdout
    assert json.loads(dstrain("status", "run", "--json", cwd=folder).stdout)["state"] == "finished"


def test_export_and_generate_with_steps(trained, folder):
    assert dstrain("export", "run", "out", "--dtype", "bf16", cwd=folder).returncode == 0
    shown = dstrain(
        "generate", "out", "--prompt", "eins", "--length", 10, "--steps", 4, "--show-steps", cwd=folder
    )
    assert [line.count("▒") for line in shown.stdout.splitlines()] == [9, 7, 3, 0, 0]


@pytest.mark.parametrize(
    "mistake", ["train.stps=1", "data.max_length=999"], ids=["found at once", "found by every rank"]
)
def test_a_mistake_gets_one_line_and_exit_code_2(folder, mistake):
    result = dstrain("train", "config.yaml", mistake, "--ranks", 2, cwd=folder)
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("Error: ")
    assert mistake.partition("=")[0] in line


def test_the_command_line_starts_without_the_heavy_libraries():
    code = (
        "import sys, dstrain.cli; dstrain.train; print({'torch', 'transformers', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
