"""Sweeps on this machine: the grid, failures, kills, and the states that `status` shows."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dstrain
from dstrain.api.submit import submit
from dstrain.config.loading import load_config
from dstrain.errors import UserError
from dstrain.experts.library import open_library
from dstrain.scheduler.site import Site
from dstrain.studies.sweeps.folder import Attempt, add_runs, find_sweep
from dstrain.studies.sweeps.grid import plan_runs
from tests import tiny
from tests.cluster import faults
from tests.cluster.faulty_methods import METHOD
from tests.cluster.processes import losses
from tests.experts.samples import TASKS, library_config, rows_of
from tests.launching import train_here

BASE = load_config({"output": "/runs/s", "model": {"name": "m"}, "data": {"train": "rows.jsonl"}})


def names(vary, seeds=1):
    return [run.name for run, _ in plan_runs(BASE, vary, seeds)]


def states(result):
    return [run.state for run in result.runs]


def test_every_combination_comes_before_any_gets_its_next_seed():
    planned = plan_runs(load_config(BASE, ["train.seed=7"]), ["train.lr=1e-4,0.5", "method.shift=no,yes"], 2)
    assert [(c.train.seed, c.train.lr) for _, c in planned] == [
        (seed, lr) for seed in (7, 8) for lr in (1e-4, 1e-4, 0.5, 0.5)
    ]
    run, config = planned[0]
    assert run.settings == {"train.lr": 1e-4, "method.shift": False}
    assert config.output == "/runs/s/train.lr=0.0001,method.shift=false/seed-7"


def test_the_same_values_name_the_same_runs_however_they_are_written():
    expected = ["train.lr=0.0001/seed-0", "train.lr=1.0/seed-0"]
    assert names(["train.lr=1e-4, 1"]) == names({"train.lr": (0.0001, 1.0)}) == expected
    assert (
        names([], 2) == names(["train.seed=0,1"]) == names({"train.seed": range(2)}) == ["seed-0", "seed-1"]
    )


def test_values_may_be_lists_mappings_null_and_text_that_looks_like_a_number():
    vary = ["train.betas=[0.9,0.99],[0.5,0.6]", "model.adapter=null,{rank: 4}", "model.revision=1.10,'a,b'"]
    configs = [config for _, config in plan_runs(BASE, vary, 1)]
    assert {config.train.betas for config in configs} == {(0.9, 0.99), (0.5, 0.6)}
    assert {config.model.adapter and config.model.adapter.rank for config in configs} == {None, 4}
    assert {config.model.revision for config in configs} == {"1.10", "a,b"}


@given(st.lists(st.text(min_size=1, max_size=300), min_size=2, max_size=4, unique=True))
def test_any_text_gets_a_plain_folder_of_its_own_and_reaches_the_config(texts):
    planned = plan_runs(BASE, {"model.revision": texts}, 1)
    assert [config.model.revision for _, config in planned] == texts
    for run, config in planned:
        assert shlex.quote(run.name) == run.name and len(run.name) < 220
        assert Path(config.output).resolve().parents[1] == Path("/runs/s")


@pytest.mark.parametrize(
    ("vary", "seeds", "message"),
    [
        (["train.lr"], 1, "not a key and its values"),
        (["train.lr=1,2,"], 1, "not a key and its values"),
        (["train.rl=1,2"], 1, "Unknown setting 'train.rl'"),
        (["train.lr=1,fast"], 1, "train.lr"),
        (["train.lr=1e-4,0.0001"], 1, "a value twice"),
        (["train.lr=1", "train.lr=2"], 1, "names train.lr twice"),
        (["output=a,b"], 1, "cannot vary"),
        (["train.seed=1,2"], 2, "either --seeds or"),
        (["model.adapter.rank=2,4", "model.adapter=null,{}"], 1, "would replace model.adapter.rank"),
        ({"train.lr": 0.1}, 1, "a list of values"),
        ({"train.steps": range(1, 10**12)}, 1, "may have 1,000"),
        (["train.lr=1,2"], 10**12, "may have 1,000"),
    ],
)
def test_a_wrong_grid_is_refused(vary, seeds, message):
    with pytest.raises(UserError, match=message):
        plan_runs(BASE, vary, seeds)


def test_a_sweep_survives_a_failure_and_a_kill_and_ends_as_single_runs_do(
    make_config, pairs, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    config = make_config("sweep", METHOD, "checkpoint.every_steps=1", f"data.cache_dir={tmp_path}/cache")
    shutil.copy(pairs / "train.jsonl", "a.jsonl")
    grid = {"vary": {"data.train": ["b.jsonl", "a.jsonl"]}, "seeds": 2}

    with monkeypatch.context() as faulty:
        faulty.setenv("TEST_FAULT", faults.plan(3, "SIGTERM", 0)["TEST_FAULT"])
        result = dstrain.sweep(config, **grid)
        assert (states(result), result.signal) == (["failed", "stopped", "not begun", "not begun"], 15)
        assert "b.jsonl" in result.runs[0].error and result.runs[1].step == 3
        assert dstrain.status("sweep").runs == result.runs

        faulty.setenv("TEST_FAULT", faults.plan(3, "SIGKILL", 0)["TEST_FAULT"])
        result = dstrain.sweep(config, **grid)
        assert states(result) == ["failed", "finished", "failed", "failed"]
        assert "killed by SIGKILL" in result.runs[3].error

    shutil.copy("a.jsonl", "b.jsonl")
    assert dstrain.sweep(config, **grid).finished
    for seed in (0, 1):
        train_here(make_config(f"alone-{seed}", f"train.seed={seed}"))
        for file in "ab":
            assert losses(f"sweep/data.train={file}.jsonl/seed-{seed}") == losses(f"alone-{seed}")
    assert losses("alone-0") != losses("alone-1")
    assert len(list(Path("cache").rglob("manifest.json"))) == 2  # one for each file, not each run

    starts = Path("sweep/data.train=a.jsonl/seed-0/starts.jsonl")
    before = starts.read_text()
    assert dstrain.sweep(config, **grid).finished and starts.read_text() == before
    assert submit(config, site=Site(gpus_per_node=0), dry_run=True, **grid).script == ""
    with pytest.raises(UserError, match=r"train.lr: 0.01 -> 0.5"):
        dstrain.sweep(config, ["train.lr=0.5"], **grid)
    assert dstrain.status("sweep").finished

    extension = {"overrides": ["train.steps=5"], "vary": {"data.train": ["a.jsonl"]}}
    with monkeypatch.context() as faulty:
        faulty.setenv("TEST_FAULT", faults.plan(5, "raise", 0)["TEST_FAULT"])
        assert states(dstrain.sweep(config, **extension)) == ["failed"]
    assert dstrain.status(starts.parent).state == "stopped"  # although it has the export of four steps
    longer = dstrain.sweep(config, **extension)
    assert [(run.state, run.step) for run in longer.runs] == [("finished", 5)]

    shutil.rmtree(starts.parent / "checkpoints")
    assert dstrain.sweep(config, **extension).finished
    (starts.parent / "run.json").write_text("")
    assert states(dstrain.status("sweep")) == ["finished", "failed", "finished", "finished"]


def test_each_run_of_a_config_with_experts_is_a_library(lm, embedder, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", rows_of(*TASKS))
    config = library_config(tmp_path / "sweep", lm("t5"), rows, embedder)
    for _ in range(2):
        assert states(dstrain.sweep(config)) == ["finished"]
    assert [expert.name for expert in open_library(tmp_path / "sweep/seed-0").experts()] == sorted(TASKS)


def test_a_mistake_that_all_runs_share_is_refused_before_anything_is_written(make_config, tmp_path):
    with pytest.raises(UserError, match=r"Unknown setting 'method.blok_size'"):
        dstrain.sweep(make_config(tmp_path / "sweep"), vary=["method.blok_size=2,4"])
    assert not (tmp_path / "sweep").exists()


def test_a_sweep_and_a_run_never_share_a_folder(make_config, tmp_path):
    train_here(make_config(tmp_path / "run", "train.steps=1"))
    with pytest.raises(UserError, match="holds a single run"):
        dstrain.sweep(make_config(tmp_path / "run"), seeds=2)
    add_runs(tmp_path / "sweep", [run for run, _ in plan_runs(BASE, [], 1)])
    with pytest.raises(UserError, match="holds a sweep"):
        train_here(make_config(tmp_path / "sweep"))
    with pytest.raises(UserError, match=r"is a sweep. Name one of the runs"):
        dstrain.export(tmp_path / "sweep", tmp_path / "exported")


def test_earlier_runs_stay_listed_only_if_they_began_or_were_queued(tmp_path):
    begun, queued, mistyped, never, new = (run for run, _ in plan_runs(BASE, [], 5))
    sweep = add_runs(tmp_path, [begun, queued, mistyped, never])
    sweep.folder(begun).mkdir()
    sweep.record(queued, Attempt(job="7_0"))
    sweep.record(mistyped, Attempt(job="7_1", error="No such file."))
    add_runs(tmp_path, [new])
    assert find_sweep(tmp_path).runs == [begun, queued, new]


@pytest.mark.parametrize(("content", "message"), [("{", "damaged"), ('{"format_version": 2}', "newer")])
def test_an_unreadable_list_of_runs_is_named(tmp_path, content, message):
    (tmp_path / "sweep.json").write_text(content)
    with pytest.raises(UserError, match=message):
        dstrain.status(tmp_path)


def test_a_dry_run_gives_each_task_a_line_and_writes_nothing(make_config, tmp_path):
    text = "it's $(touch pwned)\nEND_OF_CONFIG\n"
    options = {"vary": {"logging.wandb": [text, "b"]}, "seeds": 2, "max_parallel": 3, "check": False}
    script = submit(make_config(tmp_path / "sweep"), site=Site(), dry_run=True, **options).script
    lines = script.split("<<'END_OF_CONFIG'\n")[1].split("\nEND_OF_CONFIG\n")[0].splitlines()
    assert [json.loads(line)["config"]["logging"]["wandb"] for line in lines] == [text, "b", text, "b"]
    assert "#SBATCH --array=0-3%3\n" in script and not (tmp_path / "sweep").exists()
