"""The table of `dstrain compare`, from what runs have logged and kept."""

import json
from pathlib import Path

import pytest
from scipy import stats
from typer.testing import CliRunner

import dstrain
from dstrain.cli import app
from dstrain.errors import UserError
from dstrain.runs.evaluations import Evaluation, write_evaluation
from tests.studies.synthetic import STEPS, config_for, write_run, write_sweep

LOSSES = [[2.0, 2.2, 2.4], [1.9, 2.0, 2.1]]


@pytest.fixture(autouse=True)
def _sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sweep(Path("my"), ["train.lr=1e-4,3e-4"], LOSSES)


def command(*words):
    return CliRunner().invoke(app, ["compare", *words], catch_exceptions=False).stdout


def keep(scores, pattern="*/seed-*", **fields):
    for run in Path("my").glob(pattern):
        write_evaluation(run, Evaluation(**{"step": STEPS, "data": "/d/test.jsonl"} | fields, scores=scores))


def test_a_sweep_gives_a_table_with_error_bars():
    assert command("my").splitlines() == [
        "train.lr  n     valid_loss               Δ      p         test",
        "0.0001    3  2.200 ± 0.497                            baseline",
        "0.0003    3  2.000 ± 0.248  -0.200 ± 0.248  0.074  paired, n=3",
        "",
        "Means over n seeds, ± their 95% intervals (Student's t).",
        "Δ is the difference from train.lr=0.0001. p is from a two-sided t-test, and is not corrected for "
        "multiple comparisons.",
    ]


def test_json_has_each_seeds_value():
    printed = json.loads(command("my", "--json"))
    assert [row["scores"]["valid_loss"]["values"] for row in printed["rows"]] == LOSSES
    row, expected = printed["rows"][1], stats.ttest_rel(*LOSSES[::-1])
    assert (row["seeds"], row["settings"]) == ([0, 1, 2], {"train.lr": 3e-4})
    assert row["scores"]["valid_loss"]["difference"] == {
        "n": 3,
        "mean": pytest.approx(-0.2),
        "interval": pytest.approx(list(expected.confidence_interval())),
        "p": pytest.approx(expected.pvalue),
        "test": "paired",
    }


@pytest.mark.parametrize(("file", "format"), [("t.md", "markdown"), ("a/t.TEX", "latex"), ("t.csv", "csv")])
def test_a_files_suffix_chooses_its_format(file, format):
    assert command("my", "--output", file) == command("my")
    assert Path(file).read_text() == command("my", "--format", format) != command("my")


@pytest.mark.parametrize(
    "baseline",
    ["train.lr=3e-4", "method.name=sft,train.lr=0.0003", "my/train.lr=0.0003/", "my/train.lr=0.0003/seed-1"],
)
def test_a_baseline_is_named_by_settings_or_by_a_path(baseline):
    table = dstrain.compare("my", baseline=baseline)
    assert table.baseline == "train.lr=0.0003"
    assert table.rows[0]["scores"]["valid_loss"]["difference"]["mean"] == pytest.approx(0.2)


def test_missing_and_diverged_seeds_are_counted_out_and_named():
    write_sweep(Path("holes"), ["train.lr=1,2,3,4"], [[1, 2, 4], [..., 3, None], [None] * 3, [1, 2, 4]])
    lines = [" ".join(line.split()) for line in command("holes").splitlines()]
    assert lines[2:5] == [
        "2.0 2 3.000 (n=1) +1.000 none, n=1",
        "3.0 3 not finite no pairs",
        "4.0 3 2.333 ± 3.795 +0.000 paired, n=3",
    ]
    assert "Left out (has not begun): holes/train.lr=2.0/seed-0." in lines
    assert any("not finite" in line and "holes/train.lr=2.0/seed-2" in line for line in lines)
    assert "Where all seeds gave the same value, there is no interval and no p." in lines


def test_a_narrow_interval_is_not_rounded_to_nothing():
    write_sweep(Path("close"), [], [[50.0, 50.00001]])
    assert "50.00 ± 6e-05" in command("close")


def test_the_training_loss_stands_in_for_a_validation():
    assert dstrain.compare(write_run(config_for("plain"))).rows[0]["scores"]["train_loss"]["mean"] == 5
    assert dstrain.compare("my", "plain").columns == ["valid_loss", "train_loss"]


def test_best_checkpoints_that_were_chosen_differently_are_not_averaged():
    for seed, metric in enumerate(["valid_bleu", "valid_chrf"]):
        config = config_for(metric, f"train.seed={seed}", f"checkpoint.best_metric={metric}")
        write_run(config, {"valid_loss": 1}, score=1.0)
    tables = [dstrain.compare("valid_bleu", "valid_chrf", checkpoint=step) for step in (None, "best")]
    assert [table.keys for table in tables] == [[], ["checkpoint.best_metric"]]


def test_an_earlier_step_has_its_own_scores():
    keep({"bleu": 30})
    table = dstrain.compare("my", checkpoint=2)
    assert table.columns == ["valid_loss"] and table.rows[0]["scores"]["valid_loss"]["values"] == [7, 7, 7]


@pytest.mark.parametrize(
    ("overrides", "options", "split", "cause"),
    [
        (["method.prompt_weight=1"], {}, ["valid_loss"], "method.prompt_weight"),
        (["model.name=org/other"], {"valid_data": "other tokens"}, ["valid_loss"], "tokens"),
        (["data.valid=/other.jsonl"], {}, ["valid_loss", "valid_bleu"], "data.valid"),
        ([], {"valid_data": "edited"}, ["valid_loss", "valid_bleu"], "data version"),
        (["validation.samples=50"], {}, ["valid_bleu"], "the number of generations"),
        (["checkpoint.best_metric=valid_bleu"], {}, ["valid_bleu"], "the number of generations"),
        (["method.neftune_alpha=5", "validation.every_steps=1", "validation.probes=9"], {}, [], "differ"),
    ],
)
def test_scores_that_were_measured_differently_get_columns_of_their_own(overrides, options, split, cause):
    scores, same = {"valid_loss": 1, "valid_bleu": 2}, ["method.prompt_weight=0", "method.neftune_alpha=0"]
    first = write_run(config_for("a", *same), scores)
    table = dstrain.compare(
        first, write_run(config_for("b", *same, "train.lr=1", *overrides), scores, **options)
    )
    assert [name.removesuffix(" #2") for name in table.columns if name.endswith("#2")] == split
    assert cause in table.notes[0]
    tested = [name for name, cell in table.rows[1]["scores"].items() if cell["difference"]]
    assert tested == [name for name in scores if name not in split]


NESTED = {
    "accuracy": 50,
    "tasks": {"a.b": {"accuracy": 40}, "C": {"accuracy": 70}},
    "task_mean": {"accuracy": 55},
    "oracle": {"accuracy": 80},
    "best_expert": {"accuracy": "C"},
    "elbo_stderr": 0.1,
}


@pytest.mark.parametrize(
    ("metrics", "columns"),
    [
        ([], ["valid_loss", "accuracy", "task_mean.accuracy", "oracle.accuracy"]),
        (["Accuracy", "loss"], ["accuracy", "task_mean.accuracy", "oracle.accuracy", "valid_loss"]),
        (["tasks.C.accuracy", "train_loss"], ["tasks.C.accuracy", "train_loss"]),
        (["tasks.*.accuracy", "tasks.a.b.accuracy"], ["tasks.a.b.accuracy", "tasks.C.accuracy"]),
    ],
)
def test_metrics_pick_columns_from_kept_evaluations(metrics, columns):
    keep(NESTED)
    assert dstrain.compare("my", metrics=metrics).columns == columns


def test_scores_of_lm_eval_are_found_by_task_or_by_metric():
    keep(
        {"piqa": {"acc": 0.7, "acc_stderr": 0.1}, "gsm8k": {"exact_match,strict-match": 0.2}}, data="lm-eval"
    )
    expected = ["piqa.acc", "gsm8k.exact_match,strict-match"]
    for metrics in (["acc", "exact_match"], ["piqa", "gsm8k"], ["piqa.acc", "gsm8k.*"]):
        assert dstrain.compare("my", metrics=metrics).columns == expected


def test_evaluations_on_other_rows_or_with_other_options_are_kept_apart():
    keep({"bleu": 1}, rows="first", pattern="*/seed-[01]")
    keep({"bleu": 2}, rows="edited", pattern="*/seed-2")
    keep({"bleu": 3}, rows="first", options={"limit": 5})
    table = dstrain.compare("my", metrics=["bleu"])
    assert {name: cell["values"] for name, cell in table.rows[0]["scores"].items()} == {
        "bleu on test.jsonl #1": [1, 1, None],
        "bleu on test.jsonl #2": [None, None, 2],
        "bleu on test.jsonl (limit=5)": [3, 3, 3],
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ym", "ym is not the folder of a run"),
        ("my org/base", "a model that has no run, pass --data"),
        ("my --metrics valid_los", "No run has the score 'valid_los'. Did you mean 'valid_loss'"),
        ("my --baseline my", "fits 2 rows. Name one of them: 'train.lr=0.0001', 'train.lr=0.0003'"),
        ("my --baseline train.lr=5", "fits no row"),
        ("my --baseline train.rl=5", "no row has the setting 'train.rl'. Did you mean 'train.lr'"),
        ("my --format mardown", "Did you mean 'markdown'"),
        ("my --format csv --json", "either --json or --format csv"),
        ("my --limit 5", "Without --data no model is run, so limit"),
        ("my --beams 2", "Without --data no model is run, so decoding"),
        ("my --output my", "Cannot write the file my"),
        ("my --checkpoint all", "one checkpoint of each run"),
        ("my --checkpoint 9", r"No run can be compared.\nLeft out \(has no checkpoint 9\)"),
        ("my --data x.jsonl --all-experts", "--all-experts is for a library"),
        ("my --data x.jsonl --metrics task_mean.blue", "Did you mean 'bleu'"),
        ("my . --data x.jsonl", "has no config.json"),
    ],
)
def test_bad_input_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        command(*words.split())
