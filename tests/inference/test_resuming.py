"""`generate` and `evaluate` go on after a kill, to the same output, and never from stale answers."""

import json
import signal
from pathlib import Path

import pytest

import dstrain
from dstrain.api.evaluate import evaluate_predictions
from dstrain.data.cache.store import cache_folder
from dstrain.errors import RankLost
from dstrain.inference import replicas
from tests import tiny
from tests.cluster import faults
from tests.cluster.faulty_methods import METHOD
from tests.experts.samples import ANIMALS, NUMBERS, fill_here, library_config, rows_of
from tests.launching import train_here

ROWS = 10
OPTIONS = {"decoding": {"steps": 2, "temperature": 1.0}}


@pytest.fixture(scope="module")
def runs(make_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resuming")
    for name, rate in (("first", 0.01), ("second", 0.02)):
        train_here(make_config(folder / name, METHOD, f"train.lr={rate}"))
    return folder


@pytest.fixture(autouse=True)
def _rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(Path("rows.jsonl"), tiny.make_rows(ROWS))


@pytest.fixture
def asked(monkeypatch):
    """The keys of the rows that a model is asked, three at a time. A batch with `stop_at` is interrupted."""

    class Asked(list):
        stop_at = None

    def ask(method, network, request, fields, ask=replicas.ask):
        if len(keys) == keys.stop_at:
            keys.stop_at = None
            keys.clear()
            raise KeyboardInterrupt
        keys.extend(request.keys)
        return ask(method, network, request, fields)

    keys = Asked()
    monkeypatch.setattr(replicas, "ask", ask)
    monkeypatch.setattr(replicas, "ROWS_AT_ONCE", 3)
    return keys


def interrupted(asked, after, command, *arguments, **options):
    asked.clear()
    asked.stop_at = after
    with pytest.raises(KeyboardInterrupt):
        command(*arguments, **options)


def test_generate_goes_on_to_the_same_file(runs, asked):
    dstrain.generate(runs / "first", "rows.jsonl", "whole.jsonl", **OPTIONS)
    interrupted(asked, 6, dstrain.generate, runs / "first", "rows.jsonl", "out.jsonl", **OPTIONS)
    assert not Path("out.jsonl").exists()
    dstrain.generate(runs / "first", "rows.jsonl", "out.jsonl", **OPTIONS)
    assert asked == [6, 7, 8, 9]
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    assert not list(Path().glob(".*"))


def test_evaluate_goes_on_without_an_output_file(runs, asked):
    saved = cache_folder(None) / "answers"
    of_other_tests = set(saved.glob("*"))
    command = dstrain.evaluate, runs / "first", "rows.jsonl", ["chrf", "loss", "elbo"]
    whole = command[0](*command[1:], draws=2, **OPTIONS)
    interrupted(asked, 3, *command, draws=2, **OPTIONS)
    assert len(set(saved.iterdir()) - of_other_tests) == 1
    assert command[0](*command[1:], draws=2, **OPTIONS) == whole
    assert asked == list(range(3, ROWS))
    assert set(saved.iterdir()) == of_other_tests


@pytest.mark.parametrize("change", ["model", "decoding", "precision", "row", "damage"])
def test_an_answer_that_is_out_of_date_is_made_again(runs, asked, change):
    interrupted(asked, 3, dstrain.generate, runs / "first", "rows.jsonl", "out.jsonl", **OPTIONS)
    model = runs / ("second" if change == "model" else "first")
    options = OPTIONS | {"decoding": {"decoding": {"steps": 3}}, "precision": {"precision": "bf16"}}.get(
        change, {}
    )
    if change == "row":
        tiny.write_rows(Path("rows.jsonl"), [{"prompt": "Zebra"}, *tiny.make_rows(ROWS)[1:]])
    if change == "damage":
        [file] = Path(".out.jsonl.progress").iterdir()
        file.write_text(file.read_text().replace('"prediction": "', '"prediction": "x'))
    rows = dstrain.generate(model, "rows.jsonl", "out.jsonl", **options)
    assert asked == [key for key in range(ROWS) if change != "row" or key not in (1, 2)]
    assert rows == dstrain.generate(model, "rows.jsonl", **options)


def test_a_file_whose_rewriting_is_unfinished_gets_no_score(runs, asked):
    dstrain.generate(runs / "first", "rows.jsonl", "out.jsonl")
    interrupted(asked, 3, dstrain.generate, runs / "second", "rows.jsonl", "out.jsonl")
    with pytest.raises(dstrain.UserError, match="out of date"):
        evaluate_predictions("out.jsonl")
    dstrain.generate(runs / "second", "rows.jsonl", "out.jsonl")
    assert evaluate_predictions("out.jsonl") == dstrain.evaluate(runs / "second", "rows.jsonl")


def test_all_experts_go_on_and_a_retrained_one_answers_again(lm, embedder, asked):
    rows = tiny.write_rows(Path("tasks.jsonl").absolute(), rows_of(ANIMALS, NUMBERS))
    fill_here(config := library_config("library", lm("t5"), rows, embedder))
    command = dstrain.evaluate, "library", rows, ["loss"]
    whole = command[0](*command[1:], all_experts=True)
    interrupted(asked, 15, *command, all_experts=True)
    assert command[0](*command[1:], all_experts=True) == whole
    assert asked == list(range(3, 12))
    interrupted(asked, 15, *command, all_experts=True)
    fill_here(config, "train.lr=0.1", f"experts.only={ANIMALS}", accept_changes=True)
    assert command[0](*command[1:], all_experts=True) != whole
    assert asked == [*range(12), *range(3, 12)]


def test_killed_ranks_go_on_with_as_many_ranks_or_fewer(runs, monkeypatch):
    count = 2 * replicas.ROWS_AT_ONCE + 2
    tiny.write_rows(Path("rows.jsonl"), tiny.make_rows(count, longest=2))
    command = runs / "first", "rows.jsonl", "out.jsonl"
    whole = dstrain.generate(*command, ranks=2, **OPTIONS)
    for ranks in (2, 1):
        monkeypatch.setenv(*faults.plan(f"row {count - 1}", signal.SIGKILL.name).popitem())
        with pytest.raises(RankLost):
            dstrain.generate(*command, ranks=2, **OPTIONS)
        monkeypatch.setenv(*faults.plan("row 1", "raise", None).popitem())
        dstrain.generate(*command, ranks=ranks, **OPTIONS)
        assert list(map(json.loads, Path("out.jsonl").read_text().splitlines())) == whole
