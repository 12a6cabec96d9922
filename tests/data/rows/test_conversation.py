"""What a conversation means survives reading: tools, reasoning, weights, verdicts and parts."""

import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dstrain.config.data import Source
from dstrain.data import tally
from dstrain.data.formats.record import BadRow
from dstrain.data.message import Message, ToolCall
from dstrain.data.rows.interpreter import Interpreter
from dstrain.errors import UserError
from tests.data.samples import corpora, read, refusal, spelt, write

ASK, SAY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SCHEMA = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
TOOL = {"type": "function", "function": SCHEMA}
CALL = {"name": "tide", "arguments": {"port": "Kiel"}}
CALL_AS_TEXT = {"name": "tide", "arguments": '{"port": "Kiel"}'}
RESULT = {"role": "tool", "content": "noon"}


def one(row, **options):
    [example] = read(write("rows.jsonl", [row]), **options)
    return example


def calling(**keys):
    return {"role": "assistant", "content": None, **keys}


def parts(role, *content):
    return {"role": role, "content": list(content)}


TOOL_LAYOUTS = {
    "openai": {
        "messages": [ASK, calling(tool_calls=[{"function": CALL_AS_TEXT}]), RESULT, SAY],
        "tools": [TOOL],
    },
    "objects": {
        "messages": [ASK, calling(tool_calls=[{"function": CALL}]), RESULT, SAY],
        "tools": json.dumps([TOOL]),
    },
    "calls as text": {
        "messages": [ASK, calling(tool_calls=json.dumps([CALL])), RESULT, SAY],
        "tools": [json.dumps(TOOL)],
    },
    "legacy": {
        "messages": [ASK, calling(function_call=CALL_AS_TEXT), {"role": "function", "content": "noon"}, SAY],
        "functions": [SCHEMA],
    },
    "sharegpt": {
        "conversations": [
            {"from": speaker, "value": text}
            for speaker, text in [
                ("human", "Q"),
                ("function_call", json.dumps(CALL)),
                ("observation", "noon"),
                ("gpt", "A"),
            ]
        ],
        "tools": json.dumps([SCHEMA]),
    },
    "anthropic": {
        "messages": [
            ASK,
            parts("assistant", {"type": "tool_use", "name": "tide", "input": {"port": "Kiel"}}),
            parts("user", {"type": "tool_result", "content": [{"type": "text", "text": "noon"}]}),
            SAY,
        ],
        "tools": [{"name": "tide", "input_schema": SCHEMA["parameters"]}],
    },
    "parts with values": {
        "messages": [ASK, parts("assistant", {"type": "tool_call", "value": json.dumps(CALL)}), RESULT, SAY],
        "tools": [TOOL],
    },
    "prompt and completion": {
        "prompt": [ASK],
        "completion": [calling(tool_calls=[CALL]), RESULT, SAY],
        "tools": [TOOL],
    },
    "tools in a turn": {"messages": [ASK | {"tools": [TOOL]}, calling(tool_calls=[CALL]), RESULT, SAY]},
}


@pytest.mark.parametrize("row", TOOL_LAYOUTS.values(), ids=TOOL_LAYOUTS)
def test_every_layout_of_tool_use_means_the_same(row):
    example = one(row)
    called = Message("assistant", "", tool_calls=(ToolCall("tide", '{"port": "Kiel"}'),))
    assert example.messages == [
        Message("user", "Q"),
        called,
        Message("tool", "noon"),
        Message("assistant", "A"),
    ]
    assert list(map(json.loads, example.tools)) == [TOOL]


def test_a_result_that_is_an_object_is_written_as_json_and_can_be_answered():
    result = {"role": "tool", "tool_call_id": "7", "name": "tide", "content": {"at": "noon"}}
    example = one({"messages": [ASK, calling(tool_calls=[CALL | {"id": "7"}]), result]}, need_response=False)
    assert example.response is None and example.tool_turns[0].tool_calls[0].id == "7"
    assert example.context[-1] == Message("tool", '{"at": "noon"}', call_id="7", name="tide")


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_the_nulls_that_arrow_fills_in_are_no_part_of_a_row(suffix):
    other = {"name": "wind", "parameters": {"type": "object", "properties": {"day": {"type": "integer"}}}}
    thought = SAY | {"reasoning_content": "R", "weight": 2}
    rows = [
        {"messages": [ASK, calling(tool_calls=[{"function": CALL}]), RESULT, SAY], "tools": [TOOL]},
        {
            "messages": [
                ASK,
                calling(tool_calls=[{"function": {"name": "wind", "arguments": {"day": 1}}}]),
                RESULT,
                thought,
            ],
            "tools": [{"type": "function", "function": other}],
        },
    ]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, "filled.parquet")
    write("filled.jsonl", table.to_pylist())
    assert read(f"filled.{suffix}") == read(write("rows.jsonl", rows))


def test_a_null_argument_that_the_tool_declares_is_kept():
    row = {
        "messages": [ASK, calling(tool_calls=[{"name": "tide", "arguments": {"port": None}}])],
        "tools": [TOOL],
    }
    assert one(row).tool_calls[0].arguments == '{"port": null}'


@pytest.mark.parametrize(
    "turn",
    [
        *(SAY | {key: "R"} for key in ("reasoning_content", "thinking", "reasoning")),
        parts("assistant", {"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}),
        parts("assistant", {"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}),
    ],
)
def test_reasoning_is_kept_written_inline_or_dropped_aloud(turn, caplog):
    row = {"messages": [ASK, turn]}
    assert one(row).reply == Message("assistant", "A", reasoning="R")
    assert one(row, reasoning="inline").reply == Message("assistant", "<think>\nR\n</think>\n\nA")
    assert one(row, reasoning="drop").reply == Message("assistant", "A")
    assert f"1 {tally.DROPPED_REASONING}" in caplog.text


def test_a_column_of_reasoning_is_read_once_it_is_named(caplog):
    row = {"question": "Q", "reasoning": "R", "answer": "A"}
    assert one(row).reasoning == "" and "Set columns.reasoning" in caplog.text
    assert one(row, **{"columns.reasoning": "reasoning"}).reasoning == "R"


@pytest.mark.parametrize(
    ("keys", "weight"),
    [
        ({"weight": 0}, 0),
        ({"train": False}, 0),
        ({"loss": "false"}, 0),
        ({"masked": True}, 0),
        ({"loss_weight": 0.25}, 0.25),
        ({"weight": None, "train": True}, 1),
    ],
)
def test_a_turn_has_its_weight(keys, weight):
    assert one({"messages": [ASK, SAY | keys, ASK, SAY]}).history[1].weight == weight


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "B", "label": False},
        {"prompt": "Q", "completion": "B", "label": 0},
        {"prompt": "Q", "response": "B", "label": "False"},
        {"prompt": "Q", "response": "B", "label": "rejected"},
        {"prompt": "Q", "response": "B", "rejected": True},
        {"prompt": [ASK], "completion": [SAY], "label": False},
        {"messages": [ASK, SAY], "kto_tag": False},
    ],
)
def test_a_rejected_row_is_counted_out(row):
    train, _ = corpora(write("rows.jsonl", [row, {"prompt": "Q", "completion": "A", "label": True}]))
    assert spelt(train) == ["^Q|A$"] and train.counts == {tally.REJECTED: 1}


def test_a_label_that_may_be_a_class_rejects_nothing_until_it_is_named(caplog):
    assert one({"question": "Q", "answer": "No.", "label": False}).response == "No."
    rows = write("rows.jsonl", [{"prompt": "Q", "response": text, "label": n} for n, text in enumerate("BA")])
    assert len(read(rows)) == 2 and "columns.label=label" in caplog.text
    assert [row.response for row in read(rows, **{"columns.label": "label"})] == ["A"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [ASK], "chosen": [SAY], "rejected": [SAY | {"content": "B"}]},
        {"prompt": "Q", "chosen": [ASK, SAY], "rejected": [ASK, SAY | {"content": "B"}]},
        {"chosen": [ASK, SAY], "rejected": [ASK, SAY | {"content": "B"}]},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {},
        },
    ],
)
def test_a_preference_pair_trains_what_was_chosen(row):
    train, _ = corpora(write("rows.jsonl", [row]))
    assert spelt(train) == ["^Q|A$"] and "(not used: rejected)" in train.portions[0].entry.manifest.layouts[0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [ASK, SAY], "images": ["a.png"]}, "has 'images'"),
        ({"prompt": "Q", "response": "A", "audio": {"path": "a.wav"}}, "has 'audio'"),
        ({"messages": [ASK | {"images": ["a.png"]}, SAY]}, "has 'images'"),
        ({"messages": [parts("user", {"type": "image_url", "value": "a.png"}), SAY]}, "type 'image_url'"),
        ({"messages": [parts("user", {"type": "image", "text": ""}), SAY]}, "type 'image'"),
        ({"messages": [parts("user", {"type": "text", "body": "Q"}), SAY]}, "without the key 'text'"),
        ({"messages": [ASK, SAY | {"weight": -1}]}, "a weight from 0 up"),
        ({"messages": [ASK, SAY | {"train_detail": [{"train": False}]}]}, "only a whole turn"),
        (
            {"messages": [ASK, calling(tool_calls=[{"name": "tide", "arguments": "{port"}])]},
            "not a JSON object",
        ),
        ({"messages": [ASK, calling(tool_calls=[{"arguments": {"a": 1}}])]}, "without a name"),
        ({"messages": [ASK, calling(tool_calls=[CALL | {"arguments": '{"a": 1, "a": 2}'}])]}, "'a' twice"),
        ({"messages": [ASK, SAY], "tools": "a hammer"}, "must list tools"),
        ({"messages": [ASK, SAY], "chat_template_kwargs": [1]}, "must be an object"),
    ],
)
def test_what_cannot_be_trained_as_text_is_refused_or_counted_out(row, cause):
    assert cause in refusal(write("rows.jsonl", [row]))
    train, _ = corpora(write("rows.jsonl", [row, {"messages": [ASK, SAY], "images": []}]), skip_bad_rows=True)
    assert len(train) == 1 and train.counts == {"skipped as malformed": 1}


def test_a_picture_as_bytes_is_noticed_and_can_be_ruled_out():
    pq.write_table(
        pa.Table.from_pylist([{"prompt": "Q", "response": "A", "image": b"\x89PNG"}]), "rows.parquet"
    )
    assert "has 'image'" in refusal("rows.parquet")
    assert len(read("rows.parquet", **{"columns.media": "none"})) == 1


def test_a_plain_row_may_be_about_other_tools(caplog):
    assert one({"prompt": "Q", "response": "A", "tools": ["saw"]}).tools == () and "'tools'" in caplog.text


def test_unused_keys_and_unanswered_turns_are_named():
    rows = [
        {"messages": [ASK | {"train": True}, SAY | {"score": 3}, ASK]},
        {"messages": [ASK, SAY | {"weight": 0}]},
    ]
    train, _ = corpora(write("rows.jsonl", rows))
    assert train.counts == {tally.UNANSWERED: 1, tally.NO_WEIGHT: 1}
    assert "score, train outside an assistant's turn" in train.portions[0].entry.manifest.layouts[1]


def test_a_message_is_still_a_pair_and_keeps_its_details():
    message = Message("assistant", "A", reasoning="R")
    role, content = copy = pickle.loads(pickle.dumps(message))
    assert (role, content, copy) == ("assistant", "A", message) and message != Message("assistant", "A")
    assert Message("user", "Q") == ("user", "Q") and message._replace(content="B").reasoning == "R"


def test_a_layout_that_knows_no_weights_or_tools_gets_no_such_row():
    for row, cause in [
        ({"messages": [ASK, SAY | {"weight": 0}, ASK, SAY]}, "different weights"),
        (TOOL_LAYOUTS["openai"], "only a chat template can write"),
    ]:
        with pytest.raises(UserError, match=cause):
            corpora(write("rows.jsonl", [row]))


KEYS = [
    "role",
    "content",
    "tool_calls",
    "function",
    "name",
    "arguments",
    "type",
    "text",
    "weight",
    "thinking",
]
WORDS = [
    "user",
    "assistant",
    "tool",
    "function_call",
    "text",
    "tool_use",
    "tool_result",
    "{}",
    '{"a": 1, "a": 2}',
]
values = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", *WORDS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=150)
@given(
    st.sampled_from([ASK, SAY, RESULT]),
    st.dictionaries(st.sampled_from(KEYS), values, max_size=2),
    st.none() | values,
)
def test_any_turn_is_read_or_refused_in_words(turn, keys, tools):
    interpreter = Interpreter(Source(path="rows.jsonl"), need_response=True)
    try:
        example = interpreter.example({"messages": [ASK, turn | keys, SAY], "tools": tools}, "", None)
    except BadRow as problem:
        assert str(problem).endswith(".")
    else:
        assert all(isinstance(message.content, str) for message in example.messages)
