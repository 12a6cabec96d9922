"""Reports of sweeps, evaluations and libraries, from folders whose logs are known."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dstrain
from dstrain.experts.oracle import compare
from dstrain.studies.pages import charts
from dstrain.studies.pages.cells import Cell, shaded
from dstrain.studies.sweeps.folder import Attempt
from tests.studies.logged_runs import keep, settings_of, write_library, write_run, write_sweep
from tests.studies.pages import Page

AWKWARD = "_$\\frac{$<i>&"


def reported(*folders):
    """Return the page, and each line that it plots with its colour."""
    with mock.patch.object(charts, "_plot", wraps=charts._plot) as plot:
        page = Page(dstrain.report(*folders, output=folders[0]))
    assert not page.tags & {"script", "a", "link", "i"}
    return page, [([list(side) for side in call.args[1][:4]], call.args[2]) for call in plot.call_args_list]


def test_a_sweep_has_a_band_for_each_setting_and_lists_what_is_unfinished(tmp_path):
    sweep = write_sweep(tmp_path, [{"train.lr": 0.1}, {"train.lr": 0.2}], seeds=3)
    for run in sweep.runs[0::2]:
        validation = {"step": 2, "valid_loss": 1.0 + run.seed}
        write_run(sweep.folder(run), [5 + run.seed, 2], settings_of(run), [validation])
    finished, stopped, failed = sweep.runs[1::2]
    write_run(sweep.folder(finished), [4, 3], settings_of(finished), [{"step": 2, "valid_loss": 0.5}])
    write_run(sweep.folder(stopped), [8], settings_of(stopped), finished=False)
    sweep.record(failed, Attempt(error=AWKWARD))
    page, lines = reported(tmp_path)
    assert page.tables["Settings"] == [
        ["train.lr", "Seeds", "Steps", "Last loss", "Validation loss"],
        ["0.1", "3", "2", "2.000", "2.000 ± 2.5"],
        ["0.2", "1 (+1 unfinished)", "2", "3.000", "0.5000"],
    ]
    assert page.attributes["Settings", "0.5000"] == {"style": "--shade: 1.00"}
    assert page.tables["Not finished: 2"][1:] == [
        ["train.lr=0.2/seed-1", "stopped at step 1"],
        ["train.lr=0.2/seed-2", f"failed: {AWKWARD}"],
    ]
    assert lines[0][0] == [[1, 2], [6, 2], [5, 2], [7, 2]]
    assert lines[1][0] == [[1, 2], [6, 3], [4, 3], [8, 3]]
    assert page.charts["Loss"][0].count('id="band"') == 2


def test_validation_scores_that_were_measured_differently_are_not_averaged_or_ranked(tmp_path):
    settings = [{"train.lr": 0.1}, {"train.lr": 0.1, "train.seed": 1, "validation.max_examples": 5}]
    runs = [
        write_run(tmp_path / str(number), [1], own, [{"step": 1, "valid_loss": 2.0 + number}])
        for number, own in enumerate([*settings, {"train.lr": 0.2}])
    ]
    page, _ = reported(*runs)
    assert [row[-1].strip() for row in page.tables["Settings"][1:]] == ["(validated differently)", "4.000"]
    assert not page.attributes.get(("Settings", "4.000"))


def test_a_task_of_lm_eval_with_other_rows_gets_a_column_of_its_own(tmp_path):
    runs = [write_run(tmp_path / name, [1], {"train.lr": lr}) for name, lr in (("a", 0.1), ("b", 0.2))]
    for run in runs:
        scores = {"same": {"acc": 0.5}, "edited": {"acc": 0.25}}
        keep(run, 1, scores, data="lm-eval", tasks={"same": "x", "edited": run.name})
    assert reported(*runs)[0].tables["Scores"][0][-3:] == ["same.acc", "edited.acc", "edited #2.acc"]
    table = dstrain.compare(*runs, metrics=["acc"])
    assert [list(row["scores"]) for row in table.rows] == [["same.acc", f"edited.acc #{n}"] for n in (1, 2)]


def test_only_in_a_sweep_may_a_run_not_have_begun(tmp_path):
    write_sweep(tmp_path / "sweep", [{"train.lr": 0.1}], seeds=1)
    assert reported(tmp_path / "sweep")[0].tables["Not finished: 1"][1] == ["seed-0", "has not begun"]
    (write_run(tmp_path / "run", []) / "config.yaml").unlink()
    with pytest.raises(dstrain.UserError, match="has not begun"):
        dstrain.report(tmp_path / "run")


def test_many_lines_are_divided_by_the_first_setting(tmp_path):
    grid = [{"train.lr": lr, "train.batch_size": size} for lr in (0.1, 0.2) for size in range(1, 7)]
    sweep = write_sweep(tmp_path, grid, seeds=1)
    for run in sweep.runs:
        write_run(sweep.folder(run), [run.settings["train.lr"]], settings_of(run))
    page, lines = reported(tmp_path)
    losses = [(values, colour) for (_, values, _, _), colour in lines if values != [5]]
    assert losses == [([lr], colour) for lr in (0.1, 0.2) for colour in charts._COLOURS[:6]]
    assert len(page.charts["Loss"]) == 2


def test_scores_have_their_intervals_and_a_curve_over_checkpoints(tmp_path):
    plain = write_run(tmp_path / "plain", [3, 2, 1], {"model.name": "other"})
    run = write_run(tmp_path / AWKWARD, [3, 2, 1])
    keep(run, 3, {"bleu": 30.0, "intervals": {"bleu": [28.0, 33.0]}, "tasks": {AWKWARD: {"bleu": None}}})
    keep(run, 1, {"bleu": 10.0, "elbo": 2.0, "elbo_stderr": 0.25, "intervals": {"bleu": [9.0, 12.0]}})
    keep(plain, 3, {"bleu": 20.0}, data="/elsewhere/test.jsonl")
    page, lines = reported(run, plain)
    assert "Evaluation: test.jsonl #2" in page.text
    assert page.tables["Scores"] == [["Run", "Step", "bleu"], ["plain", "3", "20.00"]]
    assert lines[-1] == ([[1, 3], [10, 30], [9, 28], [12, 33]], lines[0][1])
    page, _ = reported(run)
    assert page.tables["Scores"] == [
        ["Run", "Step", "bleu", "elbo"],
        [AWKWARD, "3", "30.00 [28.00, 33.00]", ""],
        [AWKWARD, "1", "", "2.000 (s.e. 0.25)"],
    ]
    assert page.tables["bleu by task"] == [["Run", "Step", AWKWARD], [AWKWARD, "3", "not finite"]]


def test_many_scores_of_lm_eval_run_down_the_page_with_their_errors(tmp_path):
    scores = {f"task{n}": {"match,strict": n / 10, "match_stderr,strict": 0.02} for n in range(1, 10)}
    keep(write_run(tmp_path / "run", [1]), 1, scores, data="lm-eval")
    table = reported(tmp_path / "run")[0].tables["Scores"]
    assert table[:2] == [["Run", "run"], ["Step", "1"]]
    assert table[2:] == [[f"task{n}.match,strict", f"0.{n}000 (s.e. 0.020)"] for n in range(1, 10)]


def test_losses_of_other_models_are_not_ranked_and_a_line_keeps_its_colour(tmp_path):
    runs = [write_run(tmp_path / name, [2, 1], {"model.name": name}) for name in ("one", "two")]
    keep(runs[0], 2, {"loss": 7.0, "bleu": 10.0})
    for step in (1, 2):
        keep(runs[1], step, {"loss": 6.0, "bleu": 20.0})
    page, lines = reported(*runs)
    assert page.attributes["Scores", "6.000"] == {}
    assert page.attributes["Scores", "20.00"] == {"style": "--shade: 1.00"}
    assert lines[-1][1] == lines[1][1] != lines[0][1]


def test_a_sweep_of_libraries_has_each_expert_over_its_seeds(tmp_path):
    sweep = write_sweep(tmp_path, [{"train.lr": 0.1}], seeds=3)
    for run in sweep.runs[:2]:
        losses = {AWKWARD: [4, 1 + 2 * run.seed], "copied": None}
        library = write_library(sweep.folder(run), losses, settings_of(run))
        sweep.record(run, Attempt(finished=True))
        scores = {AWKWARD: {"x": {"bleu": 30.0 + run.seed}}, "copied": {"x": {"bleu": 5.0}}}
        keep(library, None, {"bleu": 5.0, "routes": {"x": {"copied": 9}}} | compare(scores["copied"], scores))
    write_library(sweep.folder(sweep.runs[2]), {AWKWARD: [9]}, settings_of(sweep.runs[2]), [AWKWARD])
    page, lines = reported(tmp_path)
    assert page.tables["Experts: 2"][1:] == [
        [AWKWARD, "lora", "100", "2", "2.000 ± 13"],
        ["copied", "lora", "", "", ""],
    ]
    assert page.tables["Experts: 1"][1] == [AWKWARD, "unfinished", "1", "9.000"]
    matrix = "Each expert's bleu on each task of test.jsonl"
    assert page.tables[matrix] == [["Expert", "x"], [AWKWARD, "30.50 ± 6.4"], ["copied", "5.000"]]
    assert page.attributes[matrix, "5.000"] == {"class": "marked"}
    assert dict(zip(*page.tables["Scores"], strict=True))["oracle.bleu"] == "30.50 ± 6.4"
    assert lines[0][0] == [[1, 2], [4, 2], [4, 1], [4, 3]]


@given(st.lists(st.dictionaries(st.integers(0, 99), st.floats(-9, 9), min_size=1, max_size=40), min_size=1))
def test_a_band_holds_its_line_and_spans_all_the_seeds(curves):
    line = charts.over_seeds([sorted(curve.items()) for curve in curves])
    assert (line.low <= line.values + 1e-9).all() and (line.values <= line.high + 1e-9).all()
    assert (line.steps[0], line.steps[-1]) == (min(map(min, curves)), max(map(max, curves)))


def test_a_run_that_diverged_does_not_flatten_the_shades():
    cells = [Cell(value=value) for value in (1.0, 2.0, 3.0, 1e6, None)]
    assert [cell.shade for cell in shaded(cells, "loss")] == pytest.approx([1, 2 / 3, 1 / 3, 0, 0])
