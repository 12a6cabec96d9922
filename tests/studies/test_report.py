"""What a run shows to people: its report, its loggers and its model card."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from unittest import mock

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dstrain
from dstrain.runs.jsonl import read_jsonl
from tests import tiny
from tests.launching import train_here
from tests.studies.pages import Page

MARKUP = "</td><script>alert('x')</script> ``` {{ 7 * 7 }}"


@pytest.fixture(scope="module")
def runs(make_config, tmp_path_factory):
    """One that lost a step to a kill and was resumed, with both loggers on, and one with LoRA."""
    root = tmp_path_factory.mktemp("report")
    valid = tiny.write_rows(root / "valid.jsonl", [{"prompt": MARKUP, "response": "one"}])
    first, second = root / "<b>first", root / "second"
    loggers = ("logging.tensorboard=true", "logging.wandb=project", "checkpoint.every_steps=1")
    config = make_config(first, f"data.valid={valid}", "validation.at_start=true", *loggers)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONFIG_DIR": str(root)}
    with mock.patch.dict("os.environ", offline, WANDB_CACHE_DIR=str(root), WANDB_DATA_DIR=str(root)):
        train_here(config, "train.stop_after=3")
        (first / "checkpoints/step-00000003").rename(root / "lost")
        train_here(config)
    train_here(make_config(second, "model.adapter={kind: lora}"))
    return first, second


def test_runs_overlay_on_a_page_where_text_stays_text(runs, tmp_path):
    page = Page(dstrain.report(*runs, output=tmp_path))
    assert {
        "Loss",
        "Validation loss",
        "Learning rate",
        "Gradient norm",
        "Tokens a second",
    } < page.charts.keys()
    assert all(colour in page.charts["Loss"][0] for colour in ("#1f77b4", "#ff7f0e"))
    assert page.charts["Loss"][0].count('id="resume"') == 1
    assert {MARKUP, "<b>first", (runs[1] / "config.yaml").read_text()} < set(page.text)
    assert "Resumed after step 2 on 1 × cpu" in "".join(page.text)
    assert [row[:2] for row in page.tables["Settings"]] == [
        ["Run", "model.adapter.kind"],
        ["<b>first", "null"],
        ["second", "lora"],
    ]
    assert not page.tags & {"script", "b", "link"}


def test_a_missing_extra_names_its_command(runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(dstrain.UserError, match=re.escape("pip install 'dstrain[report]'")):
        dstrain.report(runs[0])


def test_tensorboard_has_each_step_once_after_a_resume(runs):
    events = EventAccumulator(str(runs[0] / "tensorboard")).Reload()
    expected = [(line["step"], pytest.approx(line["loss"])) for line in read_jsonl(runs[0] / "metrics.jsonl")]
    assert [(event.step, event.value) for event in events.Scalars("loss")] == expected
    assert [event.step for event in events.Scalars("valid_loss")] == [0, 4]


def test_wandb_continues_the_same_run(runs):
    files = list(runs[0].glob("wandb/offline-run-*/run-*.wandb*"))
    assert {file.name.partition(".")[0] for file in files} == {
        f"run-{(runs[0] / 'wandb-id.txt').read_text()}"
    }
    assert b"valid_loss" in max(files).read_bytes()


def test_a_failing_or_missing_logger_never_stops_training(make_config, tmp_path, monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "wandb", None)
    (tmp_path / "tensorboard").write_text("a file is in the way")
    assert train_here(make_config(tmp_path, "logging.tensorboard=true", "logging.wandb=project")).finished
    said = capfd.readouterr().err
    assert "goes on without TensorBoard" in said and "pip install 'dstrain[wandb]'" in said


@pytest.mark.parametrize("which", [0, 1], ids=["whole", "lora"])
def test_the_model_card_tells_how_it_was_made_and_its_code_runs(runs, which, tmp_path_factory):
    card = (runs[which] / "model/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == ("transformers", "peft")[which]
    facts = yaml.safe_load(re.search(r"```yaml\n(.*?)```", card, re.S)[1])
    assert (facts["method"]["name"], facts["data"]["train"], facts["train"]["lr"]) == (
        "diffusion",
        ["train.jsonl"],
        0.01,
    )
    assert str(tmp_path_factory.getbasetemp()) not in card
    for code in re.findall(r"```python\n(.*?)```", card, re.S):
        exec(code.replace('"PATH"', json.dumps(str(runs[which] / "model"))), names := {})
    assert isinstance(names["model"].network, torch.nn.Module)
    _, script, *arguments = shlex.split(re.search(r"```sh\n(.*?)```", card, re.S)[1])
    command = [sys.executable, script.replace("PATH", str(runs[which] / "model")), *arguments]
    assert subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    if not which:
        with pytest.raises(SystemExit, match="the model has 64"):
            runpy.run_path(command[1])["sample"]("A prompt", 64)
