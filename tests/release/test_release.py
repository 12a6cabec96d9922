"""What a release offered still works: its names, its losses, and the files that it wrote."""

import json
import shutil
from pathlib import Path

import pytest

import dstrain
from dstrain.data.example import Example, Message
from tests.launching import train_each, train_here
from tests.reference import logged
from tests.release import names, record

RELEASE = Path(__file__).with_name("44e9c4d")
NAMES, RESULTS = (json.loads((RELEASE / f"{part}.json").read_text()) for part in ("names", "results"))


@pytest.fixture
def root(tmp_path):
    """A copy of the release's files. Those that name their base model are told of its new place."""
    root = shutil.copytree(RELEASE, tmp_path / "release")
    for file in [*root.rglob("adapter_config.json"), root / "library/library.json"]:
        file.write_text(file.read_text().replace(str(record.ROOT), str(root)))
    return root


def new_config(name, root, output):
    """A config for a new run. Only bilevel's rows are too long, and need the release's truncation."""
    config = record.config_of(name, root, output)
    config["data"] |= {"truncation": "prompt_start"} if name == "bilevel" else {}
    return config


def assert_follows_the_release(name, run):
    for key, curve in RESULTS["curves"][name].items():
        expected = [value and pytest.approx(value, rel=1e-4) for value in curve]
        assert logged(run, key) == expected, (name, key)


def assert_answers_as_released(place, model, root):
    answers, expected = record.answers(model, root), RESULTS["answers"][place]
    assert answers["texts"] == expected["texts"]
    assert answers["loss"] == pytest.approx(expected["loss"], rel=1e-5)


def test_every_released_name_takes_the_same_calls():
    assert list(names.breaks(NAMES)) == []


@pytest.mark.parametrize(
    ("section", "owner", "member", "released"),
    [
        ("python", "dstrain:train", "", ["config", "overrides=()", "keyword gpus=None"]),
        ("python", "dstrain:train", "", ["overrides=()", "config"]),
        ("python", "dstrain.cluster.ranks:Ranks", "world_size", None),
        ("python", "dstrain.methods.base:Method", "abstract", ["loss"]),
        ("commands", "dstrain train", "--gpus", "None"),
        ("config", "config", "train.lr", "0.1"),
    ],
)
def test_a_break_would_be_noticed(section, owner, member, released):
    changed = {**NAMES, section: {owner: {**NAMES[section][owner], member: released}}}
    breaks = list(names.breaks(changed))
    assert breaks and all(line.startswith(owner) for line in breaks)


def test_new_runs_have_the_released_losses(root):
    configs = [new_config(name, root, root / "new" / name) for name in record.RUNS]
    for name, outcome in zip(record.RUNS, train_each(configs, ranks=2), strict=True):
        assert_follows_the_release(name, outcome.output)


@pytest.mark.parametrize("name", record.RUNS)
def test_a_stopped_run_opens_and_goes_on_as_it_would_have(root, name):
    run, config = root / "runs" / name, record.config_of(name, root, root / "runs" / name)
    [saved] = dstrain.status(run, verify=True).checkpoints
    assert (saved.step, saved.ranks, saved.damage) == (record.SAVED_STEP, 2, None)
    exported = dstrain.export(run, root / "export", base=config["model"]["name"])
    assert_answers_as_released(f"runs/{name}", exported, root)
    train_here(config)
    assert [start["step"] for start in map(json.loads, (run / "starts.jsonl").open())] == [0, saved.step]
    assert_follows_the_release(name, run)


@pytest.mark.parametrize("place", ["exports/diffusion", "exports/lora", "library"])
def test_a_stored_model_answers_as_it_did(root, place):
    assert_answers_as_released(place, root / place, root)


def test_an_export_of_format_version_2_answers_as_it_did(root):
    """A LoRA adapter for block diffusion, with a mask token that its base model lacks."""
    folder = shutil.copytree(RELEASE.with_name("export-version-2"), root / "blocks")
    config = folder / "adapter_config.json"
    config.write_text(config.read_text().replace(str(record.ROOT), str(root)))
    answers, expected = record.answers(folder, root), json.loads((folder / "answers.json").read_text())
    assert answers == {"texts": expected["texts"], "loss": pytest.approx(expected["loss"], rel=1e-5)}


def test_an_export_from_before_roles_were_named_keeps_its_prompts(root):
    history = (Message("user", "eins"), Message("assistant", "one"))
    layout = dstrain.load(root / "exports/diffusion").method.layout
    assert layout.prompt_text(Example("zwei", history=history)) == "eins\none\nzwei"


def test_its_plug_ins_train_as_they_did(root, monkeypatch):
    monkeypatch.syspath_prepend(root)
    released = json.loads((root / "plug_in.json").read_text())
    for name, curves in record.train_plug_ins(root, root / "new", new_config).items():
        assert curves.keys() == released[name].keys()
        for key, curve in released[name].items():
            assert curves[key] == [value and pytest.approx(value, rel=1e-4) for value in curve], (name, key)
