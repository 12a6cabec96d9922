"""`dstrain compare --data`, on sweeps that were really trained."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
from scipy import stats
from typer.testing import CliRunner

import dstrain
from dstrain.cli import app
from dstrain.config.loading import load_config
from dstrain.inference import replicas
from dstrain.studies.sweeps.folder import Attempt, add_runs
from dstrain.studies.sweeps.grid import plan_runs
from tests import tiny
from tests.cluster.fixtures import network  # noqa: F401
from tests.distributed.test_launchers import run_bare_ranks
from tests.experts.samples import TASKS, fill_here, library_config, rows_of
from tests.launching import DSTRAIN, train_here
from tests.methods.bilevel.tasks import write_tasks


def sweep_here(config, *vary, seeds=2):
    """What `dstrain sweep` leaves, without a launch for each run."""
    planned = plan_runs(config, vary, seeds)
    sweep = add_runs(Path(config.output), [run for run, _ in planned])
    for run, own in planned:
        (fill_here if own.experts else train_here)(own)
        sweep.record(run, Attempt(finished=True))
    return sweep.path


def command(*words):
    return CliRunner().invoke(app, ["compare", *map(str, words)], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    rows = rows_of(*list(TASKS)[:2])
    with_choices = [
        row | {"choices": [row["response"], rows[place - 1]["response"]]} for place, row in enumerate(rows)
    ]
    return tiny.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", with_choices)


@pytest.fixture(scope="module")
def experts(lm, rows, embedder, tmp_path_factory):
    return library_config(tmp_path_factory.mktemp("study") / "experts", lm("t5"), rows, embedder)


@pytest.fixture(scope="module")
def multitask(experts):
    output = Path(experts.output).with_name("multitask")
    changes = [f"output={output}", "experts=null", "model.adapter=null", "checkpoint.keep_every=2"]
    return sweep_here(load_config(experts, changes))


def test_libraries_beside_multitask_runs_and_their_base(experts, multitask, rows, lm, monkeypatch):
    libraries = sweep_here(experts)
    words = [
        multitask,
        libraries,
        lm("t5"),
        "--data",
        rows,
        "--metrics",
        "accuracy",
        "--per-task",
        "--all-experts",
    ]
    table = json.loads(command(*words, "--json"))
    assert table["columns"] == [
        f"{name}.accuracy" for name in ("task_mean", "retrieved", "best_single", "oracle")
    ]
    assert [(row["label"], row["n"], len(row["scores"])) for row in table["rows"]] == [
        ("kind=run", 2, 1),
        ("kind=library", 2, 4),
        (str(lm("t5")), 1, 1),
    ]
    alone = dstrain.evaluate(libraries / "seed-1", rows, ["accuracy"], per_task=True, all_experts=True)
    for name, cell in table["rows"][1]["scores"].items():
        assert cell["values"][1] == alone[name.split(".")[0]]["accuracy"]
        gain = cell["mean"] - table["rows"][0]["scores"]["task_mean.accuracy"]["mean"]
        assert (cell["difference"]["test"], cell["difference"]["mean"]) == ("paired", pytest.approx(gain))
    monkeypatch.setattr(replicas, "load_model", None)  # from here on, all comes from kept scores
    assert "oracle.accuracy" in command(*words, "--format", "markdown")
    by_task = dstrain.compare(libraries, data=rows, metrics=["tasks.*.accuracy"], all_experts=True)
    assert {*by_task.columns} == {f"tasks.{task}.accuracy" for task in list(TASKS)[:2]}
    kept = dstrain.compare(multitask, libraries, metrics=["task_mean.accuracy", "train_loss"])
    assert kept.columns == ["task_mean.accuracy", "train_loss #1", "train_loss #2"]
    assert kept.rows[1]["scores"]["task_mean.accuracy"] == table["rows"][1]["scores"]["task_mean.accuracy"]


def test_seeds_are_tested_against_their_untuned_base(multitask, rows, lm):
    options = [
        "--metrics",
        "loss",
        "--limit",
        5,
        "--checkpoint",
        2,
        "--baseline",
        lm("t5"),
        "--resamples",
        50,
    ]
    tuned, base = json.loads(command(multitask, lm("t5"), "--data", rows, *options, "--json"))["rows"]
    losses = [dstrain.evaluate(run, rows, ["loss"], limit=5, checkpoint=2)["loss"] for run in tuned["runs"]]
    untuned = dstrain.evaluate(lm("t5"), rows, ["loss"], limit=5, bootstrap=50)
    assert tuned["scores"]["loss"]["values"] == losses and base["scores"]["loss"]["interval"] is None
    tested = tuned["scores"]["loss"]["difference"]
    assert (tested["test"], tested["mean"]) == ("one-sample", pytest.approx(fmean(losses) - untuned["loss"]))
    assert tested["p"] == pytest.approx(stats.ttest_1samp(losses, untuned["loss"]).pvalue)
    low, high = untuned["intervals"]["loss"]
    assert f"[{low:.3f}, {high:.3f}]" in command(multitask, lm("t5"), "--data", rows, *options)


def test_two_methods(experts, tmp_path):
    shared = ["experts=null", "model.adapter=null", f"data.train={write_tasks(tmp_path)}", "train.steps=1"]
    sft = sweep_here(load_config(experts, [*shared, f"output={tmp_path}/sft"]), seeds=1)
    small = ["name=bilevel", "inner_steps=1", "prefix_length=3", "latent_width=6", "outer_batch_size=2"]
    config = load_config(
        experts, [*shared, f"output={tmp_path}/bilevel", *(f"method.{each}" for each in small)]
    )
    bilevel = sweep_here(config, "method.parameterization=dp,ic", seeds=1)
    data = {"path": f"{tmp_path}/tasks/*.json", "first_per_task": 2}
    table = dstrain.compare(bilevel, sft, data=data, metrics=["rouge_l"], baseline="method.name=sft")
    assert table.notes[0] == "Evaluated on tasks/*.json (first_per_task=2)."
    assert dstrain.compare(sft, metrics=["rouge_l"]).notes[0] == table.notes[0]
    assert table.keys == ["method.name", "method.parameterization"] and table.baseline == "method.name=sft"
    assert [bool(row["scores"]["rouge_l"]["difference"]) for row in table.rows] == [True, True, False]


def test_rows_from_an_iterator_and_a_function_as_a_metric(multitask):
    def counts(predictions, references):
        return {"rows": len(references)}

    table = dstrain.compare(multitask, data=iter(rows_of("animals")), metrics=["chrf", counts])
    assert table.columns[0] == "chrf" and table.rows[0]["scores"][table.columns[1]]["values"] == [6, 6]


def test_under_a_launcher_only_rank_0_prints(multitask, rows, network, tmp_path):  # noqa: F811
    sweep = shutil.copytree(multitask, tmp_path / "sweep", ignore=shutil.ignore_patterns("evaluations"))
    words = ["compare", sweep, "--data", rows, "--metrics", "loss", "--json"]
    first, second = run_bare_ranks(network, 2, [*DSTRAIN, *words])
    assert (first.returncode, second.returncode, second.stdout, second.stderr) == (0, 0, "", ""), first.stderr
    expected = [dstrain.evaluate(multitask / f"seed-{seed}", rows, ["loss"])["loss"] for seed in (0, 1)]
    assert json.loads(first.stdout)["rows"][0]["scores"]["loss"]["values"] == pytest.approx(
        expected, rel=1e-5
    )
