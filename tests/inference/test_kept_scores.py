"""`evaluate` on any checkpoint of a run, and the scores that it keeps and reuses."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import dstrain
from dstrain.api.evaluate import evaluate_predictions
from dstrain.cli import app
from dstrain.data.cache.store import cache_folder
from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from dstrain.errors import DstrainError, UserError
from dstrain.inference import evaluation, replicas
from dstrain.inference.replicas import Inference, Replicas
from dstrain.runs.evaluations import Evaluation, read_evaluations, write_evaluation
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import read_jsonl
from dstrain.storage import atomic
from tests import tiny
from tests.experts.samples import ANIMALS, NUMBERS, fill_here, library_config, rows_of
from tests.launching import train_here
from tests.reference import saved_tensors

ROWS = tiny.make_rows(6, seed=2, longest=3)


@pytest.fixture(scope="module")
def config_at(make_config, pairs):
    saving = (
        "checkpoint={every_steps: 1, keep: 9}",
        f"data.valid={pairs / 'valid.jsonl'}",
        "validation={every_steps: 1, samples: 0}",
    )
    return lambda output: make_config(
        output, "train.steps=3", "train.warmup_steps=0", "train.lr=0.3", *saving
    )


@pytest.fixture(scope="module")
def trained(config_at, tmp_path_factory):
    return Path(train_here(config_at(tmp_path_factory.mktemp("run"))).output)


@pytest.fixture(scope="module")
def losses(trained, tmp_path_factory):
    """Each step's scores, by way of its export."""
    exports = {step: dstrain.export(trained, tmp_path_factory.mktemp("to"), step=step) for step in (1, 2, 3)}
    return {str(step): dstrain.evaluate(dstrain.load(path), ROWS, ["loss"]) for step, path in exports.items()}


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DSTRAIN_CACHE", str(tmp_path / "cache"))
    tiny.write_rows(Path("rows.jsonl"), ROWS)
    return RunFolder(shutil.copytree(trained, tmp_path / "run"))


@pytest.fixture
def loads():
    with mock.patch.object(replicas, "load_model", wraps=replicas.load_model) as load:
        yield load


def evaluate(run, metrics=("loss",), data="rows.jsonl", **options):
    return dstrain.evaluate(getattr(run, "path", run), data, metrics, **options)


def kept_steps(run):
    return [one.step for one in read_evaluations(run.path)]


def flip_a_byte(run, step):
    path = run.checkpoint(step) / "rank-00000.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")


def words(predictions, references):
    return len(" ".join(predictions).split())


def test_a_step_and_the_best_load_their_own_weights(run, losses):
    valid = {line["step"]: line["valid_loss"] for line in read_jsonl(run.samples) if line["step"]}
    for choice, step in ((1, 1), ("2", 2), ("best", min(valid, key=valid.get))):
        weights = dstrain.load(run.path, checkpoint=choice).network.weights()
        torch.testing.assert_close(weights, saved_tensors(run.path, step=step), rtol=0, atol=0)
        assert evaluate(run, checkpoint=choice) == losses[str(step)]


def test_the_commands_take_a_checkpoint(run, losses, loads):
    def output(*arguments, **options):
        return CliRunner().invoke(app, [*arguments, "--checkpoint", "1"], **options).stdout

    expected = dstrain.load(run.path, checkpoint=1).generate("Hund")
    assert (
        output("generate", "run", "--prompt", "Hund")
        == output("chat", "run", input="Hund\n")
        == f"{expected}\n"
    )
    for _ in range(2):
        printed = output("evaluate", "run", "--data", "rows.jsonl", "--metrics", "loss", "--reuse")
        assert json.loads(printed) == losses["1"]
    assert [call.args[-1] for call in loads.call_args_list] == [1, 1, 1]


def test_a_checkpoint_that_cannot_be_had_is_refused_by_name(run):
    for choice, message in (
        (7, "of step 7. It has: 1, 2, 3"),
        ("last", "a step, best"),
        (True, "a step, best"),
    ):
        with pytest.raises(UserError, match=message):
            evaluate(run, checkpoint=choice)
    with pytest.raises(UserError, match="all is for evaluate"):
        dstrain.generate(run.path, ["Hund"], checkpoint="all")
    with pytest.raises(UserError, match="is for a run folder"):
        evaluate(run.model, checkpoint=1, reuse=True)
    with pytest.raises(UserError, match="A loaded model"):
        evaluate(dstrain.load(run.path), checkpoint=1)
    flip_a_byte(run, 2)
    with pytest.raises(DstrainError, match="step-00000002 is damaged"):
        evaluate(run, checkpoint=2)
    (run.checkpoint(1) / "manifest.json").unlink()
    with pytest.raises(DstrainError, match=r"step-00000001 is damaged.*may have been the best"):
        evaluate(run, checkpoint="best")


def test_a_run_without_validation_has_no_best(make_config, tmp_path):
    train_here(make_config(tmp_path, "train.stop_after=1"))
    with pytest.raises(UserError, match=r"none is the best. Name a step. It has: 1"):
        dstrain.load(tmp_path, checkpoint="best")


def test_the_export_stands_for_deleted_checkpoints(run, losses):
    shutil.rmtree(run.checkpoints)
    assert evaluate(run, checkpoint="all") == {"checkpoints": {"3": losses["3"]}}
    assert kept_steps(run) == [3]


def test_all_goes_on_after_a_kill_and_writes_a_file_for_each_step(run, losses, loads):
    options = {"checkpoint": "all", "output": "out.jsonl", "decoding": {"length": 2}}
    loads.side_effect = [mock.DEFAULT, KeyboardInterrupt, mock.DEFAULT, mock.DEFAULT]
    with pytest.raises(KeyboardInterrupt):
        evaluate(run, ["loss", words], **options)
    scores = evaluate(run, ["loss", words], **options)["checkpoints"]
    assert [call.args[-1] for call in loads.call_args_list] == [1, 2, 2, 3]
    assert {step: {"loss": own["loss"]} for step, own in scores.items()} == losses
    for step, own in scores.items():
        assert evaluate_predictions(f"out.step-{step}.jsonl", ["loss", words]) == own
    assert {str(one.step): one.scores for one in read_evaluations(run.path)} == scores
    assert not list(Path().glob(".*"))


def evaluate_while_pruned(ranks, run, values):
    """The run deletes step 2 while step 1 is answered."""

    def ask(*arguments, ask=replicas.ask):
        if ranks.is_main and (path := RunFolder(Path(run)).checkpoint(2)).exists():
            atomic.discard(path)
        return ask(*arguments)

    with mock.patch.object(replicas, "ask", ask):
        return evaluation.evaluate_rows(Replicas(run, Inference(checkpoint="all"), ranks), values)


def test_ranks_pass_over_a_pruned_and_a_damaged_checkpoint(run, losses):
    flip_a_byte(run, 3)
    values = {"data": {"path": str(Path("rows.jsonl").absolute())}, "metrics": ["loss"]}
    result = run_job(Job(f"{__name__}:evaluate_while_pruned", {"run": str(run.path), "values": values}), 2)
    [one] = result["evaluations"]
    assert (one["step"], one["scores"]) == (1, pytest.approx(losses["1"]))
    assert "deleted" in result["skipped"]["2"]
    assert "step-00000003 is damaged" in result["skipped"]["3"]
    assert list(evaluate(run, checkpoint="all")["skipped"]) == ["3"]


def test_intervals_are_the_same_on_two_ranks_and_kept_scores_start_none(run):
    options = {"checkpoint": "all", "bootstrap": 50, "decoding": {"gold_length": True}}
    alone = evaluate(run, ["chrf"], **options)
    assert evaluate(run, ["chrf"], ranks=2, **options) == alone
    with mock.patch.object(replicas, "run_job", side_effect=AssertionError("started ranks")):
        assert evaluate(run, ["chrf"], ranks=2, reuse=True, **options) == alone


def test_further_metrics_join_the_kept_ones_and_other_options_stay_apart(run):
    first = evaluate(run, batch_tokens=500)
    source = {"path": "rows.jsonl", "first_per_task": 4}
    other = evaluate(run, data=source, checkpoint=1, limit=2, decoding={"steps": 2})
    more = evaluate(run, ["chrf"], bootstrap=40)
    older, newer = read_evaluations(run.path)
    assert (newer.step, newer.options, newer.scores, newer.label) == (3, {}, first | more, "rows.jsonl")
    assert (older.step, older.data, older.scores) == (1, str(Path("rows.jsonl").absolute()), other)
    assert older.label == "rows.jsonl (limit=2, steps=2, first_per_task=4)"


def test_reuse_needs_the_same_weights_rows_options_and_metrics(run, loads):
    def is_reused(*arguments, **options):
        loads.reset_mock()
        evaluate(run, *arguments, reuse=True, **options)
        return not loads.called

    scores = evaluate(run, ["loss", "chrf"])
    assert list(evaluate(run, ["chrf", "loss"], reuse=True).items()) == list(scores.items())[::-1]
    assert [is_reused(), is_reused(), is_reused(data=ROWS), is_reused(checkpoint=3)] == [False, *[True] * 3]
    for change in ({"checkpoint": 2}, {"limit": 5}, {"bootstrap": 40}, {"output": "out.jsonl"}):
        assert not is_reused(**change)
    assert not any(is_reused([words]) for _ in range(2))
    tiny.write_rows(Path("rows.jsonl"), [*ROWS[:-1], ROWS[0]])
    assert not is_reused()


def test_an_export_and_a_read_only_run_keep_their_scores_in_the_cache(run, loads):
    (run.path / "evaluations").touch()  # which root cannot write into either
    for model in (run.path, run.model):
        assert evaluate(model) == evaluate(model, reuse=True)
    assert loads.call_count == len(list((cache_folder(None) / "evaluations").iterdir())) == 2
    before = evaluate(run.model, reuse=True)
    shutil.copytree(dstrain.export(run.path, "first", step=1), run.model, dirs_exist_ok=True)
    assert evaluate(run.model, reuse=True) != before


def test_scores_outlive_pruning_but_not_a_rewind(run, config_at):
    evaluate(run, checkpoint="all")
    atomic.discard(run.checkpoint(1))
    assert kept_steps(run) == [1, 2, 3]
    for path in (run.checkpoint(3), run.model):
        atomic.discard(path)
    assert kept_steps(run) == [1, 2]
    train_here(config_at(run.path), "train.lr=0.01", "train.steps=4", accept_changes=True)
    assert kept_steps(run) == [1, 2]
    for step in (2, 3):
        atomic.discard(run.checkpoint(step))
    assert kept_steps(run) == [1, 2]


def test_a_library_keeps_scores_until_its_experts_change(lm, embedder, tmp_path, loads):
    rows, library = tiny.write_rows(tmp_path / "tasks.jsonl", rows_of(ANIMALS, NUMBERS)), tmp_path / "library"
    fill_here(config := library_config(library, lm("t5"), rows, embedder))
    scores = evaluate(library, data=rows, expert=ANIMALS)
    assert evaluate(library, data=rows, expert=ANIMALS, reuse=True) == scores
    assert loads.call_count == 1
    [kept] = read_evaluations(shutil.copytree(library, tmp_path / "copy"))
    assert (kept.step, kept.options, kept.scores) == (None, {"expert": ANIMALS}, scores)
    fill_here(config, "train.lr=0.1", f"experts.only={ANIMALS}", accept_changes=True)
    assert read_evaluations(library) == []


def test_any_command_may_keep_scores_and_a_bad_file_hides_no_other(run, messages):
    write_evaluation(run.path, Evaluation(step=2, data="lm-eval: piqa", scores={"acc": 0.5}))
    (run.path / "evaluations/cut.json").write_text('{"format_version": 1, "st')
    (run.path / "evaluations/newer.json").write_text('{"format_version": 2}')
    assert [(one.label, one.scores) for one in read_evaluations(run.path)] == [
        ("lm-eval: piqa", {"acc": 0.5})
    ]
    assert "cut.json cannot be read" in (said := messages())
    assert "newer.json was written by a newer dstrain" in said


def test_reading_kept_scores_needs_no_torch():
    code = "import sys, dstrain.runs.evaluations; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
