import pytest

from dstrain.data.example import Example, Message
from tests.data.samples import pairs, read, refusal, write

USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}


def one(row, **options):
    (example,) = read(write("rows.jsonl", [row]), **options)
    assert example.row == row
    return example


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "response": "A", "question": "cause", "idx": 0, "source": "web"},
        {"prompt": "Q", "completion": "A"},
        {"instruction": "Q", "input": "", "output": "A", "text": "Below is an instruction."},
        {"instruction": "Q", "context": None, "response": "A", "category": "open_qa"},
        {"question": "Q", "answer": "A"},
        {"inputs": "Q", "targets": "A"},
        {"inputs": [1], "inputs_pretokenized": "Q", "targets": [2], "targets_pretokenized": "A"},
        {"input": "Q", "output": "A", "source": "web"},
        {"src": "Q", "tgt": "A"},
        {"translation": {"de": "Q", "en": "A"}},
        {"messages": [USER, ASSISTANT], "prompt": "Q"},
        {"messages": [{"role": "User", "content": [{"type": "text", "text": "Q"}]}, ASSISTANT, USER]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "system": ""},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {" Prompt ": "Q", "RESPONSE": "A", "task": None, "choices": None, "references": None},
    ],
)
def test_layouts_are_recognised_from_the_keys(row):
    assert one(row) == Example("Q", "A")


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"instruction": "Q", "input": "I", "output": "A"}, {}),
        ({"instruction": "Q", "context": "I", "response": "A"}, {}),
        ({"prompt": "Q", "input": "I", "response": "A"}, {}),
        ({"ask": "Q", "input": "I", "output": "A"}, {"columns.prompt": "ask"}),
        ({"prompt": "Q", "extra": "I", "response": "A"}, {"columns": {"input": "extra"}}),
    ],
)
def test_an_input_follows_its_instruction(row, options):
    assert one(row, **options).prompt == "Q\n\nI"


def test_a_field_that_early_rows_lack_is_not_lost():
    rows = [{"instruction": "Q", "output": 1}] * 2000 + [{"instruction": "Q", "input": "I", "output": "A"}]
    assert pairs(write("rows.jsonl", rows))[-2:] == [("Q", "1"), ("Q\n\nI", "A")]


def test_optional_fields():
    row = {"prompt": "Q", "response": 2, "task": 7, "choices": [1, 2], "references": ["2", "two"]}
    assert one(row) == Example("Q", "2", task="7", choices=("1", "2"), references=("2", "two"))
    assert one({"prompt": "Q", "response": "A"}, task="mine").task == "mine"


@pytest.mark.parametrize(
    "answers", [{"output": ["A", "B"]}, {"references": ["A", "B"]}, {"answers": {"text": ["A", "B"]}}]
)
def test_several_answers_are_references(answers):
    assert one({"question": "Q", **answers}) == Example("Q", "A", references=("A", "B"))


def test_history_keeps_every_turn():
    system = {"role": "system", "content": "S"}
    history = (Message("system", "S"), Message("user", "Q"), Message("assistant", "A"))
    example = one({"messages": [system, USER, ASSISTANT, USER, USER, ASSISTANT]})
    assert example == Example("Q\n\nQ", "A", history)
    assert one({"instruction": "R", "output": "B", "system": "S", "history": [["Q", "A"]]}).history == history


@pytest.mark.parametrize(
    "row", [{"prompt": "Q", "question": "cause"}, {"prompt": "Q", "response": None}, {"messages": [USER]}]
)
def test_generation_needs_no_response(row):
    assert one(row, need_response=False) == Example("Q", None)
    assert refusal("rows.jsonl").startswith("rows.jsonl, line 1: ")


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([USER, {"role": "narrator", "content": "7"}, ASSISTANT], "the role 'narrator'"),
        ([{"role": "user", "content": [{"type": "image"}]}, ASSISTANT], "type 'image'"),
        ([USER, {"role": "assistant"}], "must have a role and a content"),
        ([ASSISTANT], "no user turn"),
        ("hello", "must be a list of messages"),
    ],
)
def test_bad_conversations(messages, cause):
    assert cause in refusal(write("rows.jsonl", [{"messages": messages}]))


@pytest.mark.parametrize(
    ("row", "key", "value"),
    [
        ({"prompt": "Q", "response": "A", "question": "x", "answer": "y"}, "columns.prompt", "prompt"),
        ({"prompt": "Q", "response": "A", "completion": "y"}, "columns.response", "response"),
        ({"question": "Q", "answer": "A", "instruction": "x"}, "columns.prompt", "question"),
        ({"prompt": "Q", "Prompt": "x", "response": "A"}, "columns.prompt", "prompt"),
        ({"prompt": "x", "response": "y", "messages": [USER, ASSISTANT]}, "columns.messages", "messages"),
        ({"prompt": "Q", "response": "A", "messages": []}, "columns.messages", "none"),
        ({"prompt": "Q", "better": "A", "worse": "y"}, "columns.response", "better"),
        ({"article": "Q", "target": "A"}, "columns.prompt", "article"),
    ],
)
def test_a_doubt_lists_the_columns_and_the_setting_that_decides_it(row, key, value):
    message = refusal(write("rows.jsonl", [row]), skip_bad_rows=True)
    assert f"The columns are: {', '.join(row)}." in message
    assert f"data.{key}=NAME" in message
    assert one(row, **{key: value}) == Example("Q", "A")


def test_the_direction_of_translation_is_announced_and_kept(caplog):
    name = write(
        "rows.jsonl",
        [{"translation": {"de": "ja", "en": "yes"}}, {"translation": {"en": "no", "de": "nein"}}],
    )
    assert pairs(name) == [("ja", "yes"), ("nein", "no")]
    assert "translating de into en" in caplog.text
    assert "data.languages=en-de" in caplog.text
    assert pairs(name, languages="en-de") == [("yes", "ja"), ("no", "nein")]
    assert pairs(name, template="Translate: {translation.en}", languages="en-de")[0] == (
        "Translate: yes",
        "ja",
    )


def test_other_translation_pairs():
    assert pairs(write("rows.tsv", "en\tpt-BR\nyes\tsim\n"), languages="pt-BR-en") == [("sim", "yes")]
    assert "data.languages=" in refusal(
        write("rows.jsonl", [{"translation": {"a": "1", "b": "2", "c": "3"}}])
    )


def test_a_template_fills_in_fields_and_leaves_their_braces_alone():
    row = {"Premise": "{x}", "meta": {"tags": ["t", "u"]}, "note": None, "label": 0}
    example = one(row, template="{{{premise}}} {meta.tags.1}{note}?", columns={"response": "label"})
    assert example == Example("{{x}} u?", "0")
    assert "the template uses 'nope'" in refusal(
        "rows.jsonl", template="{nope}", columns={"response": "label"}
    )


def test_a_template_drops_an_input_only_when_told_to():
    row = {"instruction": "Q", "input": "I", "output": "A"}
    assert one(row, template="{instruction}: {input}").prompt == "Q: I"
    assert "leaves out 'input'" in refusal("rows.jsonl", template="Do: {instruction}")
    assert one(row, template="Do: {instruction}", columns={"input": "none"}).prompt == "Do: Q"


def test_first_per_task():
    name = write("rows.jsonl", [{"prompt": str(n), "response": "A", "task": n % 2} for n in range(9)])
    assert [prompt for prompt, _ in pairs(name, first_per_task=2)] == ["0", "1", "2", "3"]
