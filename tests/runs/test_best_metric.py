"""`checkpoint.best_metric` keeps the best checkpoint, through resumes and changes of settings."""

import shutil

import pytest
import torch

import dstrain
from dstrain.checkpoint.manifest import read_manifest
from dstrain.cli.export import export
from dstrain.cli.status import status
from dstrain.config.loading import load_config
from dstrain.evaluation.direction import lower_is_better
from dstrain.runs.folder import RunFolder
from dstrain.runs.retention import best_step, is_pinned, saved_records
from dstrain.training import loop
from tests import tiny
from tests.experts.samples import ANIMALS, NUMBERS, fill_here, library_config, rows_of
from tests.launching import train_here
from tests.reference import logged, saved_tensors

STOP = 3


def scripted(rewards, *more):
    method = f"method={{name: 'tests.training.methods:Scripted', rewards: [{rewards}]}}"
    steps = f"train.steps={rewards.count(',') + 1}"
    return method, steps, "checkpoint={best_metric: reward, keep: 1}", "validation.every_steps=2", *more


@pytest.mark.parametrize(
    "name", ["loss", "valid_length_loss", "valid_nll", "elbo", "valid_elbo_stderr", "grad_norm", "val/WER"]
)
def test_losses_and_errors_are_minimised(name):
    assert lower_is_better(name)


@pytest.mark.parametrize("name", ["valid_bleu_2", "accuracy_norm", "acc_norm", "glossary_f1", "outer_reward"])
def test_other_metrics_are_maximised(name):
    assert not lower_is_better(name)


@pytest.mark.parametrize(
    ("rewards", "mode", "best", "value"),
    [
        ("9, -5, 4, 2, 1, 4, 0, 0", "null", 4, 3),
        ("9, -5, 4, 2, -1, -4, 0, 0", "min", 6, -2.5),
        ("nan, inf, null, -3, nan, nan, -3, -3", "null", 4, -3),
    ],
)
def test_a_training_metric_is_averaged_between_validations(
    make_config, tmp_path, capsys, rewards, mode, best, value
):
    config = make_config(tmp_path, *scripted(rewards, f"checkpoint.best_mode={mode}"))
    train_here(config, "train.stop_after=3")  # within a mean's steps
    train_here(config)
    run = RunFolder(tmp_path)
    assert (run.checkpoint_steps(), best_step(run)) == ([best, 8], best)
    record = saved_records(run)[best]
    assert (record.best_metric, record.best_metric_value) == ("reward", value)
    assert logged(tmp_path, "mean_reward")[best - 1] == value
    status(str(tmp_path))
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.endswith("the best")]
    assert f"step-{best:08d}" in line and f"reward {value}," in line


def test_a_step_that_was_saved_but_not_validated_can_still_be_the_best(make_config, tmp_path):
    config = make_config(tmp_path, *scripted("5, 5, 1, 1", "checkpoint.every_steps=2"))
    train_here(config, "train.stop_after=2", "validation.every_steps=9")
    assert best_step(RunFolder(tmp_path)) is None
    train_here(config)
    assert (RunFolder(tmp_path).checkpoint_steps(), best_step(RunFolder(tmp_path))) == ([2, 4], 2)


def test_a_name_that_a_plug_in_does_not_log_stops_the_run_and_loses_nothing(make_config, tmp_path):
    config = make_config(tmp_path, *scripted("5, 5, 1, 1"))
    with pytest.raises(dstrain.UserError, match=r"Did you mean 'reward'\? Step 2 is saved"):
        dstrain.train(config, ["checkpoint.best_metric=rewart"], ranks=2)
    train_here(config)
    assert (RunFolder(tmp_path).checkpoint_steps(), best_step(RunFolder(tmp_path))) == ([2, 4], 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["checkpoint.best_metric=valid_blue"], "Did you mean 'valid_bleu'"),
        (["checkpoint.best_metric=chrf"], "Did you mean 'valid_chrf'"),
        (["checkpoint.best_metric=valid_lenght_loss"], "Did you mean 'valid_length_loss'"),
        (["checkpoint.best_metric=valid_length_loss", "method.length_weight=0"], "does not log"),
        (["checkpoint.best_metric=train_bleu"], "validation.probes must be above 0"),
        (["checkpoint.best_metric=valid_bleu", "data.valid=null"], "needs data.valid"),
        (["checkpoint.best_mode=max"], "best_metric, which is not set"),
    ],
)
def test_a_name_that_cannot_be_logged_is_refused_early(make_config, pairs, tmp_path, settings, message):
    with pytest.raises(dstrain.UserError, match=message):
        train_here(make_config(tmp_path / "run", f"data.valid={pairs / 'valid.jsonl'}", *settings))
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def stopped(make_config, pairs, tmp_path_factory):
    """A run whose rate climbs until it does harm."""
    output = tmp_path_factory.mktemp("best")
    validation = f"data.valid={pairs / 'valid.jsonl'}", "validation={every_steps: 1, samples: 0}"
    schedule = "train.steps=5", "train.warmup_steps=5", "train.lr=1", f"train.stop_after={STOP}"
    keeping = "checkpoint={keep: 1, best_metric: valid_chrf}", "method.decoding.steps=1"
    train_here(make_config(output, *validation, *schedule, *keeping))
    return output


@pytest.fixture
def run(stopped, tmp_path):
    return RunFolder(shutil.copytree(stopped, tmp_path / "run"))


def resume(run, *overrides):
    train_here(run.config, f"output={run.path}", "train.stop_after=null", *overrides)


def best_of(run, steps, name="valid_chrf", choose=max):
    return choose(steps, key=lambda step: logged(run.path, name)[step - 1])


def test_the_best_survives_a_failure_and_is_exported(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "validate", lambda *_: 1 / 0)
        resume(run)
    moved = shutil.copy(load_config(run.config).data.valid[0].path, tmp_path)
    resume(run, f"data.valid={moved}", "validation={every_steps: 1, metrics: []}", "train.stop_after=4")
    best = best_of(run, range(1, 5))
    assert (run.checkpoint_steps(), best_step(run), is_pinned(run, best)) == ([best, 4], best, False)
    export(str(run.path), str(tmp_path / "best"), step="best")
    weights = dstrain.load(tmp_path / "best").network.weights()
    torch.testing.assert_close(weights, saved_tensors(run.path, step=best), rtol=0, atol=0)
    next(run.checkpoint(best).glob("*.safetensors")).write_bytes(b"")
    with pytest.raises(dstrain.DstrainError, match="may have been the best"):
        dstrain.export(run.path, tmp_path / "runner-up", step="best")


@pytest.mark.parametrize(
    ("change", "name", "choose"),
    [
        ("checkpoint.best_metric=valid_tokens_loss", "valid_tokens_loss", min),
        ("method.decoding.length_beams=1", "valid_chrf", max),
        ("validation.generations=2", "valid_chrf", max),
        ("data.valid=REFERENCES", "valid_chrf", max),  # with the same tokens
    ],
)
def test_unlike_scores_are_not_compared_and_the_earlier_best_stays(
    run, tmp_path, messages, change, name, choose
):
    rows = [row | {"references": [row["response"], "one"]} for row in tiny.make_rows(5, seed=1)]
    earlier = best_of(run, range(1, STOP + 1))
    resume(run, change.replace("REFERENCES", str(tiny.write_rows(tmp_path / "valid.jsonl", rows))))
    later = best_of(run, [4, 5], name, choose)
    assert (run.checkpoint_steps(), best_step(run)) == (sorted({earlier, later, 5}), later)
    assert f"Step {earlier} stays, as the best by valid_chrf" in messages()


def test_another_direction_keeps_the_earlier_best_too(run):
    earlier = best_step(run)
    resume(run, "checkpoint.best_mode=min")
    assert best_step(run) == best_of(run, [earlier, STOP, 4, 5], choose=min) != earlier
    assert is_pinned(run, earlier)


@pytest.mark.parametrize("metric", ["null", "valid_loss", "valid_chrf"])
def test_the_best_of_a_released_run_stays(make_config, pairs, tmp_path, metric):
    validation = f"data.valid={pairs / 'valid.jsonl'}", "validation={every_steps: 1, samples: 0}"
    schedule = "train={steps: 6, warmup_steps: 6, lr: 1, stop_after: 5}", "method.decoding.steps=1"
    train_here(make_config(tmp_path, *validation, *schedule, "checkpoint={keep: 1, keep_best: true}"))
    run = RunFolder(tmp_path)
    for path in map(run.checkpoint, run.checkpoint_steps()):  # as release 44e9c4d wrote them
        manifest = read_manifest(path)
        keeping = manifest.run["config"]["checkpoint"]
        del manifest.run["score"], manifest.run["score_basis"], keeping["best_metric"], keeping["best_mode"]
        manifest.run["best_valid_loss"] = min(logged(tmp_path, "valid_loss")[: manifest.step])
        manifest.write(path)
    best = best_of(run, range(1, 6), "valid_loss", min)
    assert best_step(run) == best < 5
    resume(run, f"checkpoint.best_metric={metric}")
    assert best in run.checkpoint_steps()
    assert best_step(run) == (best_of(run, [5, 6]) if metric == "valid_chrf" else best)


@pytest.mark.parametrize(
    ("step", "message"), [("best", "no checkpoint yet"), ("last", "an integer or 'best'")]
)
def test_export_refuses_a_step_that_names_nothing(tmp_path, step, message):
    RunFolder(tmp_path / "run").create()
    with pytest.raises(dstrain.UserError, match=message):
        dstrain.export(tmp_path / "run", tmp_path / "model", step=step)


def test_experts_keep_their_best_and_are_all_checked_first(lm, embedder, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", rows_of(NUMBERS, ANIMALS))
    with_choices = [row | {"choices": [row["response"], "or"]} for row in rows_of(ANIMALS)]
    valid = tiny.write_rows(tmp_path / "valid.jsonl", [*with_choices, *rows_of(NUMBERS)])
    settings = f"data.valid={valid}", "validation={every_steps: 1, max_examples: 2}"
    config = library_config(tmp_path / "library", lm("t5"), rows, embedder, *settings)
    with pytest.raises(dstrain.UserError, match="line 7 has no `choices`"):
        fill_here(config, "checkpoint.best_metric=valid_accuracy")
    assert not (tmp_path / "library").exists()
    fill_here(config, "checkpoint.best_metric=valid_nll")
    runs = [RunFolder(path) for path in (tmp_path / "library/runs").iterdir()]
    assert [best_step(run) for run in runs] == [best_of(run, [1, 2, 3], "valid_nll", min) for run in runs]
    assert len(runs) == 2
