import pytest

from dstrain.errors import UserError
from tests.data.samples import corpora, spelt, write


def rows(*texts):
    """Rows from texts such as "ab|c$d|e": turns that alternate, the user's first."""
    conversations = [text.replace("$", "|").split("|") for text in texts]
    turns = [
        [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(t)] for t in conversations
    ]
    return write("rows.jsonl", [{"messages": messages} for messages in turns])


def test_with_prompt_start_a_long_prompt_loses_its_start():
    train, _ = corpora(rows("abcdefg|XY", "abc|XY"), max_length=8, truncation="prompt_start")
    assert spelt(train) == ["^efg|XY$", "^abc|XY$"]
    assert train.summary == "2 examples; 1 truncated: the prompt lost its start, at max_length"


@pytest.mark.parametrize(
    ("max_length", "kept"), [(7, "^ab|CD$"), (10, "^ab|CD$"), (11, "^ab|CD$ef|G"), (5, "^ab|C")]
)
def test_with_prompt_start_a_long_conversation_loses_its_end(max_length, kept):
    assert spelt(corpora(rows("ab|CD$ef|GH"), max_length=max_length, truncation="prompt_start")[0]) == [kept]


def test_each_response_is_cut_to_its_own_limit():
    train, _ = corpora(rows("a|BCD$e|FG", "a|B$c|D$e|F"), max_response_length=2)
    assert spelt(train) == ["^a|BC$e|FG$", "^a|B$c|D$e|F$"]
    assert "1 truncated: the response lost its end" in train.summary


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("a|BCDEF", "the response leaves no room for the prompt"),
        ("abcdef|G$h|I", "no response begins within max_length"),
        ("a| ", "the response is empty"),
        ("|B", "the prompt is empty"),
    ],
)
def test_a_row_with_nothing_to_learn_is_dropped_and_counted(text, reason):
    train, _ = corpora(rows(text, "a|B"), max_length=8, truncation="prompt_start")
    assert spelt(train) == ["^a|B$"]
    assert f"1 dropped: {reason}" in train.summary
    with pytest.raises(UserError, match=f"no row to train on .1 dropped: {reason}"):
        corpora(rows(text), max_length=8, truncation="prompt_start")


@pytest.mark.parametrize(("limit", "value"), [("max_length", 8), ("max_response_length", 2)])
def test_the_other_policies(limit, value):
    name = rows("a|B", "abcde|FGH")
    train, _ = corpora(name, overlong="drop", **{limit: value})
    assert spelt(train) == ["^a|B$"]
    assert train.summary.endswith(f"is longer than {limit}")
    with pytest.raises(UserError, match=rf"rows.jsonl, line 2: .* but data.{limit} is {value}\."):
        corpora(name, overlong="fail", **{limit: value})
