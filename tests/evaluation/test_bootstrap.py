"""Bootstrap intervals, against sacreBLEU's and SciPy's."""

import json
import random
from statistics import fmean, stdev

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU, CHRF
from scipy import stats
from typer.testing import CliRunner

from dstrain.api.evaluate import evaluate_predictions
from dstrain.cli import app
from dstrain.data.example import Example
from dstrain.errors import UserError
from dstrain.evaluation import answers, metrics
from dstrain.evaluation.answers import Answer
from dstrain.evaluation.summary import summarise
from tests import tiny

WORDS = [f"w{number}" for number in range(40)]
BUILT_IN = [*metrics.METRICS, *answers.BY_LIKELIHOOD]


def make_rows(count, seed=0):
    """Predictions that range from perfect to poor, and likelihoods over very different lengths."""
    draw, rows = random.Random(seed), []
    for index in range(count):
        right = draw.choices(WORDS, k=draw.randint(4, 14))
        noise, tokens = draw.random() / 2, draw.choice([1, 2, 40])
        said = [draw.choice(WORDS) if draw.random() < noise else word for word in right]
        likelihood = [-tokens * draw.uniform(1, 2 if tokens > 2 else 9), tokens]
        rows.append(
            {
                "prompt": f"row {index}",
                "response": " ".join(right),
                "prediction": " ".join(said),
                "choices": [" ".join(right), "other"],
                "choice_likelihoods": [[-draw.random(), 2], [-draw.random(), 1]],
                "response_likelihood": likelihood,
                "response_elbo": [*likelihood, 0.1],
                "task": "ab"[index % 5 > 0],
                "category": "xyz"[index % 3],
            }
        )
    return rows


ROWS = make_rows(200)


def assert_close(interval, expected):
    """Two bootstraps differ by their draws: here by about 2% of the width at either end."""
    low, high = map(float, expected)
    assert interval == pytest.approx([low, high], abs=0.08 * (high - low))


def scipy_interval(statistic, *samples, paired=True):
    options = {"n_resamples": 4000, "method": "percentile", "rng": 1, "paired": paired}
    return stats.bootstrap(samples, statistic, **options).confidence_interval


@pytest.mark.parametrize(("name", "metric"), [("bleu", BLEU()), ("chrf", CHRF())])
def test_corpus_metrics_agree_with_sacrebleus_bootstrap(name, metric):
    texts = [row["prediction"] for row in ROWS], [[row["response"] for row in ROWS]]
    theirs = metric.corpus_score(*texts, n_bootstrap=2000)
    ours = evaluate_predictions(ROWS, [name], bootstrap=2000)
    assert ours[name] == theirs.score
    assert_close(ours["intervals"][name], [theirs._mean - theirs._ci, theirs._mean + theirs._ci])


@pytest.mark.parametrize("name", ["rouge_l", "exact_match", "number_match", "accuracy", "accuracy_norm"])
def test_means_over_rows_agree_with_scipy(name):
    example = {"response": "response", "choices": "choices"}
    each = [
        answers.score([name], [Answer(**row)], [Example("", **{key: row[key] for key in example})])[name]
        for row in ROWS
    ]
    ours = evaluate_predictions(ROWS, [name], bootstrap=2000)["intervals"][name]
    assert_close(ours, scipy_interval(np.mean, each))


def test_loss_and_elbo_are_resampled_as_ratios():
    def ratio(totals, counts, axis):
        return -totals.sum(axis) / counts.sum(axis)

    expected = scipy_interval(ratio, *zip(*(row["response_likelihood"] for row in ROWS), strict=True))
    intervals = evaluate_predictions(ROWS, ["loss", "elbo"], bootstrap=2000)["intervals"]
    assert list(intervals) == ["loss", "elbo"]
    assert_close(intervals["loss"], expected)
    assert intervals["elbo"] == intervals["loss"]


def test_distinct_2_has_the_jackknifes_error_and_no_bias():
    def distinct(rows):
        return metrics.score(
            ["distinct_2"], [row["prediction"] for row in rows], [Example("", "x")] * len(rows)
        )

    count, whole = len(ROWS), distinct(ROWS)["distinct_2"]
    left_out = [distinct(ROWS[:place] + ROWS[place + 1 :])["distinct_2"] for place in range(count)]
    error = stdev(left_out) * (count - 1) / count**0.5
    ours = evaluate_predictions(ROWS, ["distinct_2"], bootstrap=2000)["intervals"]["distinct_2"]
    assert_close(ours, [whole - 1.96 * error, whole + 1.96 * error])


def test_a_mean_over_groups_is_stratified_and_the_intervals_mirror_the_scores():
    rows = [
        row | {"response_likelihood": [-index % 7 - 50 * (row["task"] == "a") - 7, 1]}
        for index, row in enumerate(ROWS)
    ]
    scores = evaluate_predictions(rows, ["loss"], per_task=True, per_category=True, bootstrap=2000)
    intervals = scores.pop("intervals")
    assert list(intervals) == list(scores)
    assert list(intervals["categories"]) == list(scores["categories"])
    a, b = ([-row["response_likelihood"][0] for row in rows if row["task"] == task] for task in "ab")
    assert_close(intervals["tasks"]["a"]["loss"], scipy_interval(np.mean, a))
    both = scipy_interval(lambda a, b, axis: (a.mean(axis) + b.mean(axis)) / 2, a, b, paired=False)
    assert_close(intervals["task_mean"]["loss"], both)
    assert intervals["loss"] == evaluate_predictions(rows, ["loss"], bootstrap=2000)["intervals"]["loss"]


def test_a_row_is_drawn_with_all_its_templates_in_whatever_order_they_come():
    rows = [{"prompt": str(number), "response": "yes"} for number in range(30)]
    first = [
        row | {"prompt_template": "A", "prediction": ["yes", "no"][at < 9]} for at, row in enumerate(rows)
    ]
    second = [
        row | {"prompt_template": "B", "prediction": ["no", "yes"][at < 9]} for at, row in enumerate(rows)
    ]
    intervals = evaluate_predictions(first + second[::-1], ["exact_match"], bootstrap=True)["intervals"]
    assert intervals["exact_match"] == pytest.approx([50, 50])
    low, high = intervals["templates"]["A"]["exact_match"]
    assert low < 60 < 80 < high
    assert intervals["templates"]["B"]["exact_match"] == pytest.approx([100 - high, 100 - low])


def test_a_function_gets_the_resamples_that_a_built_in_metric_gets():
    def same(predictions, references, rows):
        assert [row["prediction"] for row in rows] == predictions
        return {"same": 100 * fmean(map(str.__eq__, predictions, references))}

    intervals = evaluate_predictions(ROWS, ["exact_match", same], per_task=True, bootstrap=100)["intervals"]
    for own in (intervals, intervals["task_mean"], intervals["tasks"]["a"]):
        assert own["same"] == pytest.approx(own["exact_match"])


def test_resamples_without_a_score_are_left_out_with_a_warning(caplog):
    def varied(predictions, references):
        return 1 / (len(set(predictions)) - 1)

    rows = [ROWS[0] | {"response_likelihood": [0, 0]}, ROWS[1] | {"response_likelihood": [-6, 2]}]
    assert evaluate_predictions(rows, ["loss", varied], bootstrap=True)["intervals"] == {
        "loss": [3, 3],
        "varied": [1, 1],
    }
    assert "loss is not defined on 2" in caplog.text
    assert "varied is not defined on" in caplog.text


@given(st.integers(1, 6), st.integers(0, 1000))
def test_every_metric_has_an_ordered_interval_in_its_range_on_few_rows(count, seed):
    rows = [
        (Answer(**row), Example("", row["response"], choices=row["choices"], row=row))
        for row in make_rows(count, seed)
    ]
    scores = summarise(BUILT_IN, rows, per_task=False, resamples=40)
    assert list(scores["intervals"]) == BUILT_IN
    for name, (low, high) in scores["intervals"].items():
        assert 0 <= low <= high <= 100
        assert count > 1 or low == high == pytest.approx(scores[name])


@pytest.mark.parametrize("count", [-1, 1, 39])
def test_too_few_resamples_are_refused(count):
    with pytest.raises(UserError, match="at least 40"):
        evaluate_predictions(ROWS, ["loss"], bootstrap=count)


def test_the_command_takes_a_flag_or_a_count(tmp_path):
    path = str(tiny.write_rows(tmp_path / "rows.jsonl", ROWS))
    for options, count in ((["--bootstrap"], 1000), (["--resamples", "50"], 50)):
        result = CliRunner().invoke(app, ["evaluate", "--predictions", path, "--metrics", "loss", *options])
        assert json.loads(result.stdout) == evaluate_predictions(path, ["loss"], bootstrap=count)
