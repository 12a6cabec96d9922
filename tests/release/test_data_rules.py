"""A run of the release goes on with the release's truncation and order, and a new run gets the defaults."""

import json
import shutil

import pytest

from dstrain.api.prepare import prepare
from dstrain.api.preview import preview
from dstrain.checkpoint.manifest import read_manifest
from dstrain.config.loading import load_config, read_yaml
from dstrain.errors import UserError
from dstrain.experts.specs import ExpertSpecs
from dstrain.planning.workload import workload_of
from dstrain.preflight.submission import check_run
from dstrain.runs.folder import RunFolder
from dstrain.scheduler.site import Site
from dstrain.training.spec import build_run_spec
from tests import tiny
from tests.experts.samples import ANIMALS, NUMBERS, fill_here, library_config, rows_of
from tests.launching import train_here
from tests.reference import logged
from tests.release.test_release import RELEASE

OLD, NEW = ("prompt_start", "shuffled"), ("keep_task", "auto")
AS_RELEASED = ["data.truncation=prompt_start", "data.order=shuffled"]


def rules(config):
    return config.data.truncation, config.data.order


def forget_rules(folder):
    """Make the records in a folder what the release wrote, which had no such keys."""
    for file in folder.rglob("manifest.json"):
        manifest = read_manifest(file.parent)
        del manifest.run["config"]["data"]["truncation"], manifest.run["config"]["data"]["order"]
        manifest.write(file.parent)
    for file in folder.glob("experts/*/dstrain.json"):
        info = json.loads(file.read_text())
        del info["training"]["data"]["truncation"], info["training"]["data"]["order"]
        file.write_text(json.dumps(info))


def test_a_run_with_truncated_rows_keeps_its_rule_in_every_command(make_config, tmp_path):
    config, whole = (make_config(tmp_path / name, "data.max_length=14") for name in ("run", "whole"))
    assert rules(build_run_spec(config).config) == NEW
    train_here(whole, *AS_RELEASED)
    train_here(config, *AS_RELEASED, "train.stop_after=2")
    forget_rules(tmp_path / "run")

    assert rules(prepare(config).spec.config) == OLD
    assert any("lost its start" in reason for reason in preview(config).sources[0].counts)
    with workload_of(config, 1, None) as workload:
        assert rules(workload.spec.config) == OLD
    assert check_run(config, Site(gpus_per_node=0), accept_changes=False, fetch=True) > 0
    with pytest.raises(UserError, match=r"data\.truncation: prompt_start -> keep_task"):
        train_here(config, "data.truncation=keep_task")
    with pytest.raises(UserError, match=r"data\.order: shuffled -> computed"):
        train_here(config, "data.order=computed")

    train_here(config)
    assert logged(config.output, "loss") == pytest.approx(logged(whole.output, "loss"), rel=1e-5)
    folder = RunFolder(tmp_path / "run")
    for saved in (read_yaml(folder.config), read_manifest(folder.checkpoint(4)).run["config"]):
        assert (saved["data"]["truncation"], saved["data"]["order"]) == OLD


def test_a_new_run_keeps_the_defaults_that_it_began_with(make_config, tmp_path, monkeypatch):
    config = make_config(tmp_path / "run", "train.stop_after=1")
    train_here(config)
    monkeypatch.setattr(
        "dstrain.runs.data_rules.DEFAULTS", {"truncation": "prompt_start", "order": "computed"}
    )
    assert rules(build_run_spec(config).config) == rules(load_config(tmp_path / "run/config.yaml")) == NEW


def test_a_library_of_the_release_keeps_its_finished_experts_and_resumes_the_others(tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows_of(ANIMALS, NUMBERS))
    places = tmp_path / "library", RELEASE / "models/t5", data, RELEASE / "models/embedder"
    config = library_config(*places, "data.max_length=7")
    fill_here(config, *AS_RELEASED, f"experts.only={ANIMALS}")
    fill_here(config, *AS_RELEASED, f"experts.only={NUMBERS}", "train.stop_after=1")
    forget_rules(places[0])
    library = ExpertSpecs(config).library
    shutil.rmtree(library.run(ANIMALS).path)

    assert rules(prepare(config).spec.config) == OLD
    with pytest.raises(UserError, match=r"data\.truncation: prompt_start -> keep_task"):
        preview(config, ["data.truncation=keep_task"])
    outcome = fill_here(config)
    assert (outcome.skipped, outcome.trained) == ([ANIMALS], [NUMBERS])
    starts = library.run(NUMBERS).starts.read_text().splitlines()
    assert [json.loads(start)["step"] for start in starts] == [0, 1]
    shutil.rmtree(library.path / "runs")
    assert ExpertSpecs(config).pending(accept_changes=False) == []
