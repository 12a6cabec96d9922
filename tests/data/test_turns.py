from dstrain.data.tally import ADDED_TURN
from dstrain.data.tokens import Role
from tests.data.samples import Letters, corpora, spelt, write

ROLES = {"s": "system", "u": "user", "a": "assistant"}


class LastTurn(Letters):
    """Scores only the last response."""

    splits_turns = True

    def _spans(self, example):
        start, *before, response, end = super()._spans(example)
        return [start, *((ids, Role.PROMPT) for ids, _ in before), response, end]


def chat(roles, contents, **others):
    turns = zip(roles, contents, strict=True)
    return {"messages": [{"role": ROLES[role], "content": text} for role, text in turns], **others}


def test_each_assistant_turn_is_an_example():
    write("a.jsonl", [chat("suauaua", "SaAbBcC", task="t", references=["C", "D"]), chat("ua", "xX")])
    train, _ = corpora("a.jsonl", layout=LastTurn())
    assert spelt(train) == ["^S|a|A$", "^S|a|A$b|B$", "^S|a|A$b|B$c|C$", "^x|X$"]
    assert train.summary == f"4 examples; 2 {ADDED_TURN}"
    assert [(row.origin, row.task, row.references) for row in train.first_examples(4)[1:]] == [
        ("a.jsonl, line 1, turn 2", "t", ()),
        ("a.jsonl, line 1, turn 3", "t", ("C", "D")),
        ("a.jsonl, line 2", None, ()),
    ]
    assert len(corpora("a.jsonl")[0]) == 2


def test_turns_without_a_prompt_or_a_response_are_dropped_and_counted():
    write("a.jsonl", [chat("auauaua", ["H", "a", "", "b", "B", "c", " "])])
    train, _ = corpora("a.jsonl", layout=LastTurn())
    assert spelt(train) == ["^H$a|$b|B$"]
    dropped = {"dropped: the prompt is empty": 1, "dropped: the response is empty": 2}
    assert train.counts == {ADDED_TURN: 3, **dropped}


def test_an_overlong_history_loses_its_oldest_turns():
    train, _ = corpora(write("a.jsonl", [chat("uauaua", "aAbBcC")]), 8, LastTurn())
    assert spelt(train) == ["^a|A$", "^b|B$", "^c|C$"]


def test_the_hold_out_takes_whole_conversations():
    write("a.jsonl", [chat("uauaua", ["?", x, x, x, x, x]) for x in "abcdefghij"])
    train, valid = corpora("a.jsonl", layout=LastTurn(), valid_fraction=0.25)
    assert not {text[-2] for text in spelt(train)} & {text[-2] for text in spelt(valid)}
    assert (len(train), len(valid)) == (21, 9)
