"""The public functions take rows in memory, messages and metric functions, and refuse wrong arguments."""

import json
import multiprocessing
import os
import shutil
from collections.abc import Sequence
from multiprocessing import forkserver
from pathlib import Path
from statistics import fmean
from unittest import mock

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

import dstrain
from dstrain.api.evaluate import evaluate_predictions
from dstrain.api.generate import generate_one, infill_one
from dstrain.api.prepare import prepare
from dstrain.api.preview import preview
from dstrain.api.submit import submit
from dstrain.config.arguments import as_type
from dstrain.config.loading import dump_config
from dstrain.errors import UserError
from dstrain.inference import replicas
from dstrain.runs.jsonl import read_jsonl
from dstrain.scheduler.site import Site
from tests import chats, forking, tiny
from tests.api.launched_script import script
from tests.experts.samples import ANIMALS, NUMBERS, fill_here, library_config, rows_of
from tests.launching import train_here
from tests.reference import logged

SHORT = {"max_new_tokens": 4}
SAMPLED = {"max_new_tokens": 12, "temperature": 1.0}
ROWS = [
    row | {"task": "ab"[place > 1], "category": "xyz"[place % 3]}
    for place, row in enumerate(tiny.make_rows(6, longest=3))
]
PROMPTS = [row["prompt"] for row in ROWS]
ANSWERED = [
    {"prompt": "a", "response": "one", "prediction": "<think>Hm.</think> one", "id": 1},
    {"prompt": "b", "response": ["two", "2"], "prediction": "2", "id": 2},
]


@pytest.fixture(scope="module")
def model(lm):
    return dstrain.load(lm())


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The system's folder for temporary files."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("dstrain.data.memory.files.gettempdir", lambda: str(folder))
    return folder


def chrf(predictions, references):
    from sacrebleu.metrics import CHRF

    return CHRF().corpus_score(predictions, [references]).score


def renamed(scores):
    """Scores with `chrf` called `own`."""
    return json.loads(json.dumps(scores).replace('"chrf"', '"own"'))


def test_a_run_on_two_ranks_resumes_from_rows_with_the_losses_of_a_file(make_config, pairs, monkeypatch):
    rows, valid = tiny.make_rows(23), tiny.make_rows(5, seed=1)
    Path("run.yaml").write_text(dump_config(make_config("file", f"data.valid={pairs / 'valid.jsonl'}")))
    train_here("run.yaml", "validation.samples=0")
    monkeypatch.setenv("DSTRAIN_CACHE", "cache")
    given = {"output": "memory", "data.valid": valid, "validation.samples": 0}
    outcome = dstrain.train(
        "run.yaml", given | {"data.train": pd.DataFrame(rows), "train.stop_after": 2}, ranks=2
    )
    assert (outcome.step, outcome.finished) == (2, False)
    shutil.rmtree("cache")
    assert len(prepare("memory/config.yaml").spec.train) == 23
    assert dstrain.train(
        "run.yaml", given | {"data.train": datasets.Dataset.from_list(rows)}, ranks=2
    ).finished
    for key in ("loss", "valid_loss"):
        assert logged("memory", key) == [
            loss and pytest.approx(loss, rel=1e-5) for loss in logged("file", key)
        ]
        assert logged("memory", key)[-1] > 0
    assert [start["step"] for start in read_jsonl(Path("memory/starts.jsonl"))] == [0, 2]
    assert len(list(Path("memory/rows").iterdir())) == 2


def test_under_a_launcher_every_rank_must_hold_the_same_rows(make_config, lm, model):
    config = make_config("run", "train.steps=1")
    train_here(config, "output=local", f"data.train={tiny.write_rows(Path('rows.jsonl'), ROWS)}")
    with mock.patch.dict(os.environ, forking._READ_AT_IMPORT):
        forkserver.ensure_running()
    start = multiprocessing.get_context("forkserver").Process
    ranks = [
        start(target=script, args=(rank, dict(os.environ), config, lm(), ROWS, SHORT)) for rank in range(2)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    errors = Path("errors-0").read_text() + Path("errors-1").read_text()
    assert errors.count("Rank 1 has other rows in memory than rank 0") == 1, errors
    assert [rank.exitcode for rank in ranks] == [2, 2]
    assert logged("run", "loss") == pytest.approx(logged("local", "loss"), rel=1e-5)
    expected = dstrain.evaluate(model, ROWS, ["loss"]) | {"rows": 6}
    scores = [json.loads(Path(f"scores-{rank}").read_text()) for rank in range(2)]
    assert scores == [pytest.approx(expected), {}]


def test_the_other_functions_of_a_config_take_rows(make_config, scratch):
    config, rows = make_config("run"), {"data.train": pd.DataFrame(ROWS)}
    assert preview(config, rows).sources[0].examples == 6
    from_file = {"data.train": tiny.write_rows(Path("rows.jsonl"), ROWS)}
    assert dstrain.plan(config, rows) == dstrain.plan(config, from_file)
    assert not Path("run").exists() and not any(scratch.iterdir())
    assert len(prepare(config, rows).spec.train) == 6
    [kept] = Path("run/rows").iterdir()
    assert str(kept.absolute()) in submit(config, rows, site=Site(), check=False, dry_run=True).script
    with pytest.raises(UserError, match=r"^data\.train in memory, row 7: 'response' has no value"):
        preview(config, {"data.train": pd.DataFrame([*ROWS, {"prompt": "rot"}])})


def test_generate_and_evaluate_answer_rows_as_they_do_a_file(model, scratch):
    file = tiny.write_rows(Path("rows.jsonl"), ROWS)
    expected = dstrain.generate(model, file, decoding=SHORT)
    assert dstrain.generate(model, pd.DataFrame(ROWS), decoding=SHORT) == expected
    prompted = [{"prompt": row["prompt"], "prediction": row["prediction"]} for row in expected]
    assert dstrain.generate(model, PROMPTS, decoding=SHORT) == prompted
    assert evaluate_predictions(expected) == dstrain.evaluate(model, file, decoding=SHORT)
    shots = tiny.make_rows(4, seed=3)
    scores = dstrain.evaluate(model, file, ["loss"], shots=1, shots_from=tiny.write_rows(Path("s"), shots))
    assert dstrain.evaluate(model, ROWS, ["loss"], shots=1, shots_from=shots) == scores
    pairs = pd.DataFrame([(row["prompt"], row["response"]) for row in ROWS])
    source = {"rows": pairs, "columns": {"prompt": 0, "response": 1}}
    assert dstrain.evaluate(model, source, ["loss"]) == dstrain.evaluate(model, file, ["loss"])
    assert not any(scratch.iterdir())


def test_generate_goes_on_after_an_interruption(model, monkeypatch):
    asked = []

    def ask(method, network, request, fields, ask=replicas.ask):
        asked.append(list(request.keys))
        if len(asked) == 2:
            raise KeyboardInterrupt
        return ask(method, network, request, fields)

    monkeypatch.setattr(replicas, "ask", ask)
    monkeypatch.setattr(replicas, "ROWS_AT_ONCE", 3)
    with pytest.raises(KeyboardInterrupt):
        dstrain.generate(model, ROWS, decoding=SHORT)
    assert len(dstrain.generate(model, ROWS, decoding=SHORT)) == 6
    assert asked == [[0, 1, 2], [3, 4, 5], [3, 4, 5]]


def test_a_model_answers_messages_as_it_does_those_in_a_file(tmp_path):
    model = dstrain.load(chats.save_chat_model(tmp_path / "chat", next(iter(chats.TEMPLATES.values()))))
    turns = [{"role": "system", "content": "Be brief."}, chats.user("High tide?")]
    rows = [{"messages": turns}, {"prompt": "High tide?"}, {"messages": turns[1:], "tools": chats.TOOLS}]
    answered = dstrain.generate(model, tiny.write_rows(Path("rows.jsonl"), rows), decoding=SHORT)
    expected = [row["prediction"] for row in answered]
    assert expected[0] != expected[1]
    assert model.generate(turns, **SHORT) == model.generate(rows[0], **SHORT) == expected[0]
    assert model.generate([turns, turns[1:], rows[2]], **SHORT) == model.generate(rows, **SHORT) == expected
    assert model.generate(pd.Series(["High tide?"]), **SHORT) == expected[1:2]


def test_a_function_scores_as_a_built_in_metric_does_in_every_breakdown_on_two_ranks(lm, model):
    options = {"templates": ["{prompt}", "Say {prompt}"], "per_task": True, "per_category": True}
    rows = [row | {"response": "".join(map(chr, range(33, 127)))} for row in ROWS]
    expected = dstrain.evaluate(model, rows, ["chrf"], decoding=SHORT, output="out.jsonl", **options)
    own = {"own": lambda predictions, references: chrf(predictions, references)}
    assert dstrain.evaluate(lm(), rows, own, decoding=SHORT, ranks=2, **options) == renamed(expected)
    assert evaluate_predictions("out.jsonl", own, per_task=True, per_category=True) == renamed(expected)
    assert expected["spread"]["chrf"]["max"] > 0


def test_a_library_takes_rows_messages_and_functions(lm, embedder):
    rows = rows_of(NUMBERS, ANIMALS)
    fill_here(library_config("library", lm(), tiny.write_rows(Path("rows.jsonl"), rows), embedder).anchored())
    experts = dstrain.load("library")
    assert dstrain.route("library", [row["prompt"] for row in rows_of(ANIMALS)])["expert"] == ANIMALS
    assert experts.generate([chats.user("Hund Katze")]) == experts.generate("Hund Katze")
    said = experts.generate(rows, expert=NUMBERS, **SAMPLED)
    rows = [row | {"response": f"{text}!"} for row, text in zip(rows, said, strict=True)]
    expected = dstrain.evaluate(experts, rows, ["chrf"], all_experts=True, decoding=SAMPLED)
    assert dstrain.evaluate(experts, rows, {"own": chrf}, all_experts=True, decoding=SAMPLED) == renamed(
        expected
    )
    assert expected["experts"][NUMBERS] != expected["experts"][ANIMALS]
    assert dstrain.add_expert("library", experts.library.folder(NUMBERS), PROMPTS, name="new").keys == 6


def test_a_function_gets_the_arguments_that_it_names():
    def first(references, predictions):
        assert (predictions, references) == (["one", "2"], ["one", "two"])
        return np.mean(np.array(predictions) == references)

    def any_of(predictions, references, all_references, rows):
        right = fmean(text in own for text, own in zip(predictions, all_references, strict=True))
        return {"any": right, "ids": sum(row["id"] for row in rows)}

    scores = evaluate_predictions(ANSWERED, ["exact_match", first, any_of, lambda p, r: 7, lambda p, r: 8])
    assert scores == {"exact_match": 100, "first": 0.5, "any": 1, "ids": 3, "lambda": 7, "lambda_2": 8}


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ("bleu", "Put it in a list"),
        ([], "metrics is empty"),
        ([3], "each item a string, a function"),
        ([lambda text: 1], r"must take two lists"),
        ([lambda p, r: None], "returned None"),
        ([lambda p, r: [1, 0]], r"returned \[1, 0\]"),
        ([lambda p, r: {}], "returned {}"),
        ([lambda p, r: {"f1": float("nan")}], "returned nan as 'f1'"),
        ([lambda p, r: {p[0]: 1}], "the same keys"),
        (["bleu", {"bleu": chrf}], "Two results are called 'bleu'"),
        ({"tasks": chrf}, "Two results are called 'tasks'"),
    ],
)
def test_a_wrong_metric_is_refused(metrics, message):
    with pytest.raises(UserError, match=message):
        evaluate_predictions([row | {"task": row["prompt"]} for row in ANSWERED], metrics, per_task=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: dstrain.train(None), "config is None, but it must be a string, a path, a dict or"),
        (lambda _: dstrain.train("quickstart", "train.lr=1"), "overrides is .* Put it in a list"),
        (lambda _: dstrain.train("quickstart", ranks="2"), "ranks is '2', but it must be an integer"),
        (lambda _: dstrain.train("quickstart", rank=2), "Did you mean 'ranks'"),
        (lambda _: dstrain.train("quickstart", {"method.shift": print}), "but a setting is text"),
        (lambda _: dstrain.train({"data": ROWS}), "'data' is a section"),
        (
            lambda _: dstrain.plan("quickstart", site={"nodes": 2}),
            r"must be a dstrain\.scheduler\.site\.Site",
        ),
        (lambda _: dstrain.bench("quickstart", sweep=256), "Put it in a list"),
        (lambda _: dstrain.plan("quickstart", prompt_tokens=-1), "prompt_tokens is -1"),
        (lambda _: dstrain.load(3), "model is 3"),
        (lambda _: dstrain.load("model", device="gpu"), "The device is 'gpu'"),
        (lambda _: dstrain.evaluate(3, ROWS), "model is 3"),
        (lambda _: dstrain.status(None), "run is None"),
        (lambda _: dstrain.report(), "at least one run"),
        (lambda _: dstrain.report(["a", "b"]), "One of runs is"),
        (lambda _: dstrain.merge("a", "out"), "models is 'a'"),
        (lambda _: evaluate_predictions(ANSWERED, limit=0), "limit is 0"),
        (lambda _: evaluate_predictions(ROWS), "^predictions in memory, row 1 has no `prediction`"),
        (lambda model: dstrain.evaluate(model, PROMPTS), "data in memory, row 1: .* is not a dict"),
        (lambda model: dstrain.evaluate(model, []), "data is empty"),
        (lambda model: dstrain.evaluate(model, ROWS, shots=1, shots_from=3), "shots_from is 3"),
        (lambda model: dstrain.generate(model, {"prompt": PROMPTS}), "dict of columns"),
        (lambda model: dstrain.generate(model, [{"prompt": "a"}, {"prompt": None}]), "row 2: the prompt is"),
        (lambda model: dstrain.generate(model, ["rot", " "]), "row 2: the prompt is empty"),
        (lambda model: dstrain.generate(model, [str(tiny.write_rows(Path("a.jsonl"), ROWS))]), "is a file"),
        (lambda model: dstrain.generate(model, ROWS, output=3), "output is 3"),
        (lambda model: generate_one(model, ["rot"]), "prompt is"),
        (lambda model: infill_one(model, "rot"), "parts is 'rot'"),
        (lambda model: model.infill(None), "texts is None"),
        (lambda model: model.generate(None), "prompt 1: None is not a text"),
        (lambda model: model.generate(["rot", 3]), "prompt 2: 3 is not a text"),
        (lambda model: model.generate({"prompt": PROMPTS}), "dict of columns"),
        (lambda model: model.generate([{"role": "system", "content": "Hi"}]), "has no user turn"),
    ],
)
def test_a_wrong_argument_is_a_user_error(call, message, model):
    with pytest.raises(UserError, match=message):
        call(model)


def test_numbers_and_collections_of_other_types_are_taken(model):
    assert as_type(5e9, int, "shard_bytes") == 5_000_000_000
    assert as_type(torch.tensor([0.5, 0.25]), Sequence[float] | None, "weights") == [0.5, 0.25]
    assert model.generate(dict.fromkeys(PROMPTS).keys()) == model.generate(list(dict.fromkeys(PROMPTS)))
