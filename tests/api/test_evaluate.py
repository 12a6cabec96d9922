import json
from statistics import fmean, pstdev

import pytest

import dstrain
from dstrain.api.evaluate import evaluate_predictions
from dstrain.data.example import Example
from dstrain.errors import UserError
from dstrain.evaluation.metrics import score
from tests import launching, tiny

GOLD = {"gold_length": True, "steps": 2}
ALL = ["chrf", "rouge_l", "loss", "accuracy", "accuracy_norm"]
ROWS = [
    {**row, "task": "ab"[index > 1], "choices": ["red cat or dog", row["response"], "blue"][:: (-1) ** index]}
    for index, row in enumerate(tiny.make_rows(7, longest=3))
]


@pytest.fixture(scope="module")
def model(masked_model):
    return dstrain.load(masked_model())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("exam") / "rows.jsonl", ROWS)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def likelihood(model, prompt, response):
    return model.method.log_likelihoods(model.network, [Example(prompt, response)], 4096)[0]


def test_text_metrics_score_what_the_model_generates(model, data):
    examples = [Example(row["prompt"], row["response"]) for row in ROWS[:5]]
    expected = score(["chrf"], model.generate(examples, **GOLD), examples)
    assert dstrain.evaluate(model, data, ["chrf"], decoding=GOLD, limit=5) == expected


def test_loss_is_the_mean_over_all_response_tokens(model, data):
    totals, counts = zip(*(likelihood(model, row["prompt"], row["response"]) for row in ROWS), strict=True)
    assert dstrain.evaluate(model, data, ["loss"]) == {"loss": pytest.approx(-sum(totals) / sum(counts))}


def test_accuracy_ranks_by_the_sum_and_accuracy_norm_by_the_mean(model, data, tmp_path):
    def chosen(row, key):
        return max(row["choices"], key=lambda choice: key(*likelihood(model, row["prompt"], choice)))

    by_sum = [chosen(row, lambda total, count: total) for row in ROWS]
    by_mean = [chosen(row, lambda total, count: total / count) for row in ROWS]
    scores = dstrain.evaluate(model, data, ["accuracy", "accuracy_norm"], output=tmp_path / "out.jsonl")
    assert by_sum != by_mean
    assert [row["prediction"] for row in read_rows(tmp_path / "out.jsonl")] == by_sum
    for name, choices in (("accuracy", by_sum), ("accuracy_norm", by_mean)):
        right = [choice == row["response"] for choice, row in zip(choices, ROWS, strict=True)]
        assert scores[name] == pytest.approx(100 * fmean(right))


def test_each_task_is_scored_alone_and_counts_once_in_the_mean(model, data, tmp_path):
    scores = dstrain.evaluate(model, data, ["loss"], per_task=True)
    alone = {
        task: dstrain.evaluate(model, tiny.write_rows(tmp_path / f"{task}.jsonl", rows), ["loss"])["loss"]
        for task, rows in (("a", ROWS[:2]), ("b", ROWS[2:]))
    }
    assert {task: each["loss"] for task, each in scores["tasks"].items()} == pytest.approx(alone)
    assert scores["task_mean"]["loss"] == pytest.approx(fmean(alone.values()))
    assert scores["loss"] == dstrain.evaluate(model, data, ["loss"])["loss"]


def test_templates_give_their_mean_and_spread(model, data, tmp_path):
    templates = ["{prompt} oder Tiger", "Zebra Zebra {prompt}"]
    scores = dstrain.evaluate(model, data, ["loss"], templates=templates)
    alone = []
    for template in templates:
        rows = [{**row, "prompt": template.format(**row)} for row in ROWS]
        alone.append(
            dstrain.evaluate(model, tiny.write_rows(tmp_path / "rows.jsonl", rows), ["loss"])["loss"]
        )
    assert [scores["templates"][template]["loss"] for template in templates] == pytest.approx(alone)
    assert scores["loss"] == pytest.approx(fmean(alone))
    expected = {"min": min(alone), "max": max(alone), "std": pstdev(alone)}
    assert scores["spread"]["loss"] == pytest.approx(expected, abs=1e-5)


def test_shots_precede_the_prompt_in_the_same_template(model, data, tmp_path):
    shots = tiny.write_rows(tmp_path / "shots.jsonl", [{"prompt": "Kamel", "response": "camel"}])
    options = {"shots": 1, "shots_from": shots, "templates": ["und {prompt}"], "limit": 1}
    total, count = likelihood(model, f"und Kamel\ncamel\nund {ROWS[0]['prompt']}", ROWS[0]["response"])
    assert dstrain.evaluate(model, data, ["loss"], **options) == {"loss": pytest.approx(-total / count)}


def test_saved_predictions_give_the_same_scores_without_a_model(model, data, tmp_path):
    options = {"templates": ["{prompt}", "und {prompt}"], "decoding": GOLD, "per_task": True}
    scores = dstrain.evaluate(model, data, ALL, output=tmp_path / "out.jsonl", **options)
    assert evaluate_predictions(tmp_path / "out.jsonl", ALL, per_task=True) == scores


def test_generate_keeps_each_row_and_its_order(model, data, tmp_path):
    rows = dstrain.generate(model, data, tmp_path / "new" / "out.jsonl", decoding={"length": 2})
    texts = model.generate([row["prompt"] for row in ROWS], length=2)
    assert rows == [{**row, "prediction": text} for row, text in zip(ROWS, texts, strict=True)]
    assert read_rows(tmp_path / "new" / "out.jsonl") == rows
    with pytest.raises(UserError, match="line 1 has no `response_likelihood`"):
        evaluate_predictions(tmp_path / "new" / "out.jsonl", ["loss"])


@pytest.mark.parametrize(
    ("row", "metric", "options", "message"),
    [
        ({}, "accuracy", {}, "line 1 has no `choices`"),
        ({"choices": ["x", "y"]}, "accuracy", {}, "'one' is none of the choices"),
        ({}, "loss", {"per_task": True}, "line 1 has no `task`"),
        ({}, "loss", {"templates": ["{question}"]}, "the template uses 'question'"),
        ({}, "loss", {"shots_from": "more.jsonl"}, "--shots-from needs --shots"),
        ({}, "loss", {"output": "."}, "Cannot write the file"),
        ({}, "acuracy", {}, "Did you mean 'accuracy'"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(tmp_path, row, metric, options, message):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "eins", "response": "one", **row}])
    with pytest.raises(UserError, match=message):
        dstrain.evaluate(tmp_path / "no-model", data, [metric], **options)


def test_an_option_of_another_family_is_refused(model, data):
    with pytest.raises(UserError, match=r"no decoding option 'beams'.*length_beams"):
        dstrain.evaluate(model, data, decoding={"beams": 2})


def test_two_ranks_count_each_of_seven_rows_once(model, masked_model, data, tmp_path):
    arguments = ["--metrics", ",".join(ALL), "--gold-length", "--steps", 2, "--temperature", 1, "--ranks", 2]
    result = launching.dstrain(
        "evaluate", masked_model(), "--data", data, "--output", tmp_path / "two", *arguments
    )
    alone = dstrain.evaluate(model, data, ALL, decoding={**GOLD, "temperature": 1}, output=tmp_path / "one")
    assert json.loads(result.stdout) == pytest.approx(alone), result.stderr
    two, one = (
        [(row["prompt"], row["prediction"]) for row in read_rows(tmp_path / n)] for n in ("two", "one")
    )
    assert two == one


def test_more_ranks_than_rows(model, masked_model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS[:1])
    alone = dstrain.generate(model, data, decoding=GOLD)
    assert dstrain.generate(masked_model(), data, decoding=GOLD, ranks=2) == alone
