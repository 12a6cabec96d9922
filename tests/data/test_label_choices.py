"""`label_choices` gives the rows of a task with few labels those labels as their choices."""

import json
from pathlib import Path

import pytest
import xxhash

import dstrain
from dstrain.api.evaluate import evaluate_predictions
from dstrain.data.cache import key, shards
from dstrain.errors import UserError
from dstrain.experts.retrieval import key_text
from tests.data.samples import corpora, read, write

LABELS = {"few": ["red", "dog", "red ", "blue"], "many": ["cat", "dog", "red", "blue"], "one": ["cat"] * 4}
ROWS = [
    {"prompt": f"Hund {place}", "response": labels[place], "task": task}
    for place in range(4)
    for task, labels in LABELS.items()
]
FEW = ("blue", "dog", "red")


def test_the_labels_come_from_all_of_a_tasks_rows_and_own_choices_stay():
    own = {"prompt": "Q", "response": "a", "task": "own", "choices": ["b", "a"]}
    name = write("rows.jsonl", [*ROWS, own, own | {"response": "b"}])
    choices = {row.task: row.choices for row in read(name, label_choices=3, first_per_task=1)}
    assert choices == {"few": FEW, "many": (), "one": (), "own": ("b", "a")}


def test_training_has_them_for_retrieval_keys_though_a_task_spans_files(monkeypatch):
    monkeypatch.setattr(shards, "SMALLEST_SHARD", 1)
    Path("rows").mkdir()
    write("rows/a.jsonl", ROWS[:3]), write("rows/b.jsonl", ROWS[3:])
    assert corpora("rows")[0].example(0).choices == ()
    train, _ = corpora("rows", label_choices=3)
    assert key_text(train.example(0)) == "Answer Choices: blue ||| dog ||| red, Instance: Hund 0"


def test_the_setting_is_not_in_the_cache_key_when_unset(monkeypatch):
    hashed = []
    monkeypatch.setattr(
        key.xxhash,
        "xxh3_128_hexdigest",
        lambda text: hashed.append(text) or xxhash.xxh3_128(text).hexdigest(),
    )
    corpora(write("rows.jsonl", ROWS))
    [identity] = [text for text in hashed if b"first_per_task" in text]
    assert b"label_choices" not in identity


def test_a_super_natural_instructions_task_is_ranked_and_its_predictions_score_again(lm):
    model = dstrain.load(lm())
    for task, labels in LABELS.items():
        instances = [{"input": "Hund", "output": [label]} for label in labels]
        Path(f"{task}.json").write_text(json.dumps({"Definition": ["Name it."], "Instances": instances}))
    options = {"label_choices": 3, "first_per_task": 2}
    scores = dstrain.evaluate(model, {"path": "few.json"} | options, ["accuracy"], output="out.jsonl")
    saved = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert [len(row["choice_likelihoods"]) for row in saved] == [3, 3]
    assert evaluate_predictions("out.jsonl", ["accuracy"]) == scores
    with pytest.raises(UserError, match="instance 1 has no `choices`"):
        dstrain.evaluate(model, {"path": "many.json"} | options, ["accuracy"])
