"""Rows in memory become the file that the same rows would be."""

import copy
import datetime
import json
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from dstrain.config.data import Source
from dstrain.data.memory.files import RowFiles
from dstrain.data.memory.prompts import read_prompts
from dstrain.data.message import Message, ToolCall
from dstrain.data.reading import read_examples
from dstrain.errors import UserError
from dstrain.preflight.inputs import open_config
from tests import chats, tiny

ROWS = tiny.make_rows(5)
CALLING = [chats.user("High tide?"), chats.calling("Kiel"), chats.result("noon"), chats.assistant("At noon.")]


def lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def written(rows):
    with RowFiles() as files:
        return lines(files.add(rows, "data"))


def examples(rows):
    with RowFiles() as files:
        return list(read_examples(Source(path=files.add(rows, "data"), encoding="cp1252")))


def config(train, output="run"):
    return {"output": str(output), "model": {"name": "model"}, "data": {"train": train}}


def test_every_container_of_the_same_rows_gives_one_file(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    frame = pd.DataFrame(ROWS, index=[9, 3, 3, 1, 0]).astype({"prompt": "category"})
    containers = [ROWS, tuple(ROWS), iter(ROWS), frame, dataset, dataset.to_iterable_dataset()]
    containers += [dataset.with_format(kind) for kind in ("numpy", "pandas", "arrow", "torch")]
    with RowFiles(tmp_path, keep=True) as files:
        [path] = {files.add(rows, "data") for rows in containers}
    assert lines(path) == ROWS and list(tmp_path.iterdir()) == [Path(path)]
    assert containers[-1].format["type"] == "torch"


def test_cells_become_what_json_holds():
    cells = [
        *((missing, None) for missing in (float("nan"), np.float32("nan"), pd.NA, pd.NaT)),
        (np.datetime64("NaT", "ns"), None),
        (np.int64(4), 4),
        (np.float32(0.1), 0.1),
        (np.bool_(True), True),
        (np.array(["a", "b"]), ["a", "b"]),
        (("a", {1: np.array(2)}), ["a", {"1": 2}]),
        (datetime.date(2020, 1, 2), "2020-01-02"),
        (np.datetime64("2020-01-02T03:04", "ns"), "2020-01-02 03:04:00"),
        (Decimal("1.50"), "1.50"),
        (b"text", "text"),
        ("a\u2028b\r\n\ud83d", "a\u2028b\r\n\ud83d"),
    ]
    rows = written([{"cell": cell} for cell, _ in cells])
    assert json.dumps([row["cell"] for row in rows]) == json.dumps([expected for _, expected in cells])


def test_a_frame_keeps_each_columns_type_and_a_named_index():
    frame = pd.DataFrame({0: [4, 5], 1: np.float32([0.1, np.nan]), 2: pd.array([None, 7], "Int64")})
    frame.index = pd.Index(["a", "b"], name="task")
    before = frame.copy()
    expected = [{"0": 4, "1": 0.1, "2": None, "task": "a"}, {"0": 5, "1": None, "2": 7, "task": "b"}]
    assert json.dumps(written(frame)) == json.dumps(expected)
    assert frame.equals(before)


def test_a_dataset_gives_the_rows_that_its_user_sees():
    dataset = datasets.Dataset.from_list(ROWS)
    assert written(dataset.select([3, 0, 1]).select([1, 0])) == [ROWS[0], ROWS[3]]
    assert written(dataset.with_format("numpy", ["prompt"])) == [{"prompt": row["prompt"]} for row in ROWS]
    shouting = dataset.with_transform(lambda batch: {"text": list(map(str.upper, batch["prompt"]))})
    assert written(shouting) == [{"text": row["prompt"].upper()} for row in ROWS]
    features = {"label": datasets.ClassLabel(names=["no", "yes"]), "score": datasets.Value("float32")}
    typed = datasets.Dataset.from_dict({"label": [1, -1], "score": [0.1, 2]}, datasets.Features(features))
    assert written(typed) == [{"label": "yes", "score": 0.1}, {"label": None, "score": 2.0}]


def test_conversations_mean_what_they_do_in_a_file(tmp_path):
    other = {"type": "function", "function": {"name": "clock", "strict": True}}
    rows = [{"messages": CALLING, "tools": chats.TOOLS}]
    rows.append({"messages": [chats.user("Grüße"), chats.assistant("Hi", weight=2)], "tools": [other]})
    expected = list(read_examples(str(tiny.write_rows(tmp_path / "rows.jsonl", rows))))
    assert examples(rows) == examples(datasets.Dataset.from_list(rows)) == expected
    assert read_prompts(rows) == (expected, False)
    assert read_prompts(rows[0]) == (expected[:1], True)


def test_message_objects_keep_their_roles_and_calls():
    turns = [Message("user", "High tide?"), Message("assistant", "", tool_calls=(ToolCall("tide", id="7"),))]
    turns.append(Message("tool", "noon", call_id="7"))
    [example], is_single = read_prompts(turns)
    assert is_single and example.messages == turns


def test_rows_mix_with_other_sources_and_take_their_settings(tmp_path):
    with_path = [{"path": "a.py", "de": "rot", "en": "red"}]
    columns = {"prompt": "de", "response": "en"}
    given = config(["/a.jsonl", ROWS, {"rows": with_path, "weight": 3, "columns": columns}], tmp_path)
    before = copy.deepcopy(given)
    with open_config(given, {"data": {"valid": pd.DataFrame(ROWS[:2])}, "train.lr": np.float32(0.5)}) as one:
        named, plain, weighted = one.data.train
        assert (named.path, lines(plain.path), lines(one.data.valid[0].path)) == ("/a.jsonl", ROWS, ROWS[:2])
        assert (lines(weighted.path), weighted.weight, weighted.columns.prompt) == (with_path, 3, "de")
    assert given == before and one.train.lr == 0.5
    assert not Path(plain.path).parent.exists() and not any(tmp_path.iterdir())


def test_a_recipe_takes_more_rows_than_a_config_may_have_values(tmp_path):
    rows = ROWS * 6000
    with open_config("quickstart", {"output": tmp_path, "data.train": rows}, keep=True) as loaded:
        path = Path(loaded.data.train[0].path)
    assert path.parent == tmp_path / "rows" and lines(path) == rows


def test_a_damaged_copy_is_written_again(tmp_path):
    path = Path(RowFiles(tmp_path, keep=True).add(ROWS, "data"))
    path.write_bytes(path.read_bytes().swapcase())
    assert lines(RowFiles(tmp_path, keep=True).add(ROWS, "data")) == ROWS


def circular():
    row = {}
    row["self"] = row
    return row


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ([{"path": "a.csv", "prompt": "de", "response": "en"}], r'train\.0\.prompt.*\{"rows": rows\}'),
        ([{"path": "a.csv", "wieght": 2}], "Did you mean 'weight'"),
        (["a.csv", ROWS[0]], r"Unknown setting 'data\.train\.1\.prompt'"),
        ([{"weight": 2}], "needs a 'path' or 'rows'"),
        (ROWS[0], "Put a single row in a list"),
        ([], "train is empty"),
        (pd.DataFrame(), "data.train is empty"),
        ([("rot", "red")], "neither a source nor a row"),
        ([ROWS[0], "rot"], "data.train in memory, row 2: 'rot' is not a dict"),
        ({"prompt": ["rot"], "response": ["red"]}, "dict of columns"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), r"splits: dataset\['train'\]"),
        (datasets.Dataset.from_dict({"image": [None]}).cast_column("image", datasets.Image()), "no text"),
        ({"rows": ROWS, "split": "train"}, "'split' does not apply"),
        ({"rows": "a.csv"}, "must be a list of dicts"),
        (pd.DataFrame([[1, 2]], columns=[1, "1"]), "'1' is used twice"),
        ([{"prompt": {"a", "b"}}], "row 1: 'prompt' holds a value of the type set"),
        ([circular()], "nested more than 64"),
    ],
)
def test_a_mistake_is_refused_and_leaves_nothing(train, message, tmp_path):
    with pytest.raises(UserError, match=message), open_config(config(train, tmp_path), (), keep=True):
        pass
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_list_of_rows_imports_neither_pandas_nor_datasets():
    code = (
        "import sys; from dstrain.api.evaluate import evaluate_predictions as score;"
        "print(score([{'prompt': 'a', 'response': 'b', 'prediction': 'b'}], ['exact_match']),"
        "{'pandas', 'datasets', 'torch'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True) == "{'exact_match': 100.0} set()\n"
    )


def test_calls_gain_no_arguments_on_their_way_through_arrow():
    def row(name, **arguments):
        call = {"function": {"name": name, "arguments": arguments}}
        return {"messages": [chats.user("Go."), {"role": "assistant", "content": "", "tool_calls": [call]}]}

    dataset = datasets.Dataset.from_list([row("weather", city="Rome"), row("find", word="tide")])
    for rows in (dataset.to_pandas(), dataset.to_iterable_dataset().map(dict)):
        with RowFiles() as files:
            calls = [example.tool_calls[0].arguments for example in read_examples(files.add(rows, "data"))]
        assert calls == ['{"city": "Rome"}', '{"word": "tide"}']
