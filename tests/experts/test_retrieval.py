"""Routing, and answering with a library."""

import json
from statistics import fmean

import pytest
from typer.testing import CliRunner

import dstrain
from dstrain.cli import app
from dstrain.data.example import Example
from dstrain.experts.oracle import compare
from dstrain.experts.retrieval import key_text, sample, tally
from tests import tiny
from tests.experts.samples import ANIMALS, COLOURS, NUMBERS, TASKS, rows_of


def test_a_tie_goes_to_the_expert_voted_for_first():
    assert tally("BAAB") == ("B", {"B": 2, "A": 2})
    assert tally("BAA").expert == "A"


def test_the_papers_key_text():
    assert key_text(Example("Why?", "So")) == "Answer Choices: None, Instance: Why?"
    assert (
        key_text(Example("Is it?", choices=("yes", "no"))) == "Answer Choices: yes ||| no, Instance: Is it?"
    )


def test_queries_are_random_rows_or_all_there_are():
    assert sample(5, 32) == [0, 1, 2, 3, 4]
    assert len(set(sample(1000, 32))) == 32 < max(sample(1000, 32))


def test_route_shows_the_votes(library, tmp_path):
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows_of(ANIMALS)[:2] + rows_of(COLOURS))
    printed = CliRunner().invoke(app, ["experts", "route", str(library().path), "--data", str(file)]).stdout
    result = json.loads(printed)
    assert (result["expert"], result["votes"]) == (COLOURS, {COLOURS: 6, ANIMALS: 2})
    assert result["tasks"][ANIMALS] == {"expert": ANIMALS, "votes": {ANIMALS: 2}}
    listing = CliRunner().invoke(app, ["experts", "list", str(library().path)]).stdout
    assert all(f"6     6  {name}" in listing for name in TASKS)


def test_rows_go_by_task_or_one_by_one(library, tmp_path):
    untold = [{"prompt": row["prompt"]} for row in rows_of(ANIMALS)[:1] + rows_of(NUMBERS)[:2]]
    file, experts = tiny.write_rows(tmp_path / "rows.jsonl", untold), dstrain.load(library().path)
    for route, expected in (("task", [NUMBERS] * 3), ("row", [ANIMALS, NUMBERS, NUMBERS])):
        assert [row["expert"] for row in dstrain.generate(experts, file, route=route)] == expected


@pytest.mark.parametrize(
    "case", [("bottleneck", "t5"), ("bottleneck", "llama"), ("lora", "t5"), ("full", "t5")]
)
def test_swapping_experts_gives_each_ones_own_scores_and_leaves_no_trace(library, rows, case):
    def loss(model, **options):
        return dstrain.evaluate(model, rows, ["loss"], **options)["loss"]

    experts = dstrain.load(library(*case).path)
    first, other, again = (loss(experts, expert=name) for name in (ANIMALS, NUMBERS, ANIMALS))
    assert first == again != other
    assert other == pytest.approx(loss(library(*case).folder(NUMBERS)), rel=1e-5)
    if case[0] != "full":
        assert experts.model(ANIMALS).network is experts.model(NUMBERS).network


def test_every_expert_is_scored_on_every_task(library, rows):
    scores = dstrain.evaluate(library().path, rows, ["loss"], all_experts=True)
    table = {name: [own[task]["loss"] for task in TASKS] for name, own in scores["experts"].items()}
    assert scores["routes"] == {name: {name: 6} for name in TASKS}
    own = [table[name][place] for place, name in enumerate(TASKS)]
    assert scores["retrieved"]["loss"] == pytest.approx(fmean(own))
    assert scores["best_single"]["loss"] == pytest.approx(min(map(fmean, table.values())))
    assert scores["oracle"]["loss"] == pytest.approx(fmean(map(min, *table.values())))


@pytest.mark.parametrize(("metric", "best"), [("elbo", "low"), ("wer", "low"), ("accuracy_norm", "high")])
def test_the_best_expert_is_at_the_better_end_of_its_metric(metric, best):
    experts = {"low": {"task": {metric: 1.0}}, "high": {"task": {metric: 2.0}}}
    assert compare(experts["low"], experts)["best_expert"] == {metric: best}


def test_the_oracle_takes_each_tasks_best_expert_where_retrieval_did_not():
    """In the library above, retrieval is never wrong, and so its score is the oracle's."""

    def scores(first, second):
        return {"x": {"loss": first, "chrf": first}, "y": {"loss": second, "chrf": second}}

    report = compare(retrieved=scores(4, 8), experts={"a": scores(1, 8), "b": scores(4, 3)})
    assert report["retrieved"] == {"loss": 6, "chrf": 6}
    assert report["best_expert"] == {"loss": "b", "chrf": "a"}
    assert report["best_single"] == {"loss": 3.5, "chrf": 4.5}
    assert report["oracle"] == {"loss": 2, "chrf": 6}
