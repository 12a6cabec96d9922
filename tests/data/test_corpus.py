from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dstrain.data.sampling import capped
from dstrain.data.tokens import Role, Tokens
from dstrain.errors import UserError
from tests.data.samples import Letters, corpora, numbered, read, spelt, write


def test_sources_follow_one_another_each_with_its_own_settings():
    write("a.jsonl", [{"q": "a", "response": "b"}, {"q": "broken"}])
    write("b.csv", "frage;response\nü;d\n", "cp1252")
    other = {"path": "b.csv", "encoding": "cp1252", "columns": {"prompt": "frage"}}
    train, valid = corpora(["a.jsonl", other], columns={"prompt": "q"}, skip_bad_rows=True)
    assert (spelt(train), valid) == (["^a|b$", "^ü|d$"], None)
    assert train.lengths.tolist() == [5, 5]
    assert train.summary == "2 examples; 1 skipped as malformed"


def test_sources_of_one_layout_are_reported_in_one_line(caplog):
    files = [write(f"{name}.jsonl", numbered(3, name)) for name in "abc"]
    with caplog.at_level("INFO", "dstrain"):
        corpora([*files, write("d.jsonl", [{"question": "a", "answer": "b"}])])
    assert [line for line in caplog.messages if "read as" in line] == [
        "a.jsonl and 2 more: read as prompt -> response",
        "d.jsonl: read as question -> answer",
    ]


def test_the_text_of_an_example_matches_its_tokens():
    write("a.jsonl", [{"prompt": "dropped", "response": ""}, *numbered(1500)])
    train, valid = corpora(["a.jsonl", write("b.jsonl", numbered(40, "r"))], valid_fraction=0.2)
    for corpus in (train, valid):
        indices = [len(corpus) - 1, 0, len(corpus) // 2]
        texts = [f"^{example.prompt}|{example.response}$" for example in map(corpus.example, indices)]
        assert texts == [spelt(corpus)[index] for index in indices]
    assert [example.prompt[0] for example in valid.first_examples(3)] == ["q", "r", "q"]


def test_the_cache_keeps_all_of_an_example():
    rows = [
        {
            "prompt": "ü",
            "response": "b",
            "system": "s",
            "task": "t",
            "choices": ["b"],
            "references": ["b", "c"],
        },
        {"definition": "Add.", "input": "1 1", "output": "2"},
    ]
    train, _ = corpora(write("set/rows.jsonl", rows))
    examples = read("set/rows.jsonl")
    Path("set/rows.jsonl").unlink()
    assert train.first_examples(5) == examples
    assert train.example(1).origin == "rows.jsonl, line 2"


def test_used_ids_are_those_of_the_examples_kept():
    name = write("rows.jsonl", [{"prompt": chr(0x4E00 + n), "response": "a"} for n in range(50)])
    train, _ = corpora({"path": name, "max_examples": 20})
    expected = sorted(set(map(ord, "".join(spelt(train)))))
    assert train.used_ids().tolist() == expected
    (portion,) = train.portions
    assert portion.entry.used_ids(portion.chosen, examples_at_once=7).tolist() == expected


@given(
    st.lists(st.integers(0, 3), min_size=1),
    st.integers(1, 5),
    st.none() | st.integers(1, 9),
    st.integers(0, 9),
)
def test_caps_keep_as_many_as_they_allow(tasks, per_task, overall, seed):
    kept = capped(np.array(tasks), per_task, overall, seed).tolist()
    allowed = sum(min(count, per_task) for count in Counter(tasks).values())
    assert len(kept) == min(allowed, overall or allowed)
    assert kept == sorted(set(kept))
    assert max(Counter(tasks[number] for number in kept).values()) <= per_task


def test_a_cap_samples_the_whole_task():
    name = write("rows.jsonl", numbered(100, task="big") + numbered(3, "s", task="small"))
    train, _ = corpora(name, max_per_task=10)
    examples = train.first_examples(99)
    assert Counter(example.task for example in examples) == {"big": 10, "small": 3}
    assert max(int(example.prompt[1:]) for example in examples) > 50
    assert train.summary == "13 examples; 90 left out by a cap"


def test_the_hold_out_is_a_seeded_share():
    name = write("rows.jsonl", numbered(200))
    train, valid = corpora(name, valid_fraction=0.1)
    assert (len(train), len(valid)) == (180, 20)
    assert sorted(spelt(train) + spelt(valid)) == sorted(spelt(corpora(name)[0]))
    assert spelt(corpora(name, valid_fraction=0.1)[1]) == spelt(valid)
    assert spelt(corpora(name, valid_fraction=0.1, seed=1)[1]) != spelt(valid)
    assert len(corpora(name, valid_fraction=0.0001)[1]) == 1


def test_no_prompt_is_on_both_sides_of_the_hold_out():
    other = write("b.jsonl", numbered(50, response="other"))
    train, valid = corpora([write("a.jsonl", numbered(50)), other], valid_fraction=0.2)
    trained, held = ({text.split("|")[0] for text in spelt(corpus)} for corpus in (train, valid))
    assert (len(held), trained & held) == (10, set())
    with pytest.raises(UserError, match="leaves none of the 3 examples"):
        corpora(write("same.jsonl", numbered(1) * 3), valid_fraction=0.1)


def test_the_fingerprint_covers_what_alters_the_run_and_nothing_else():
    def fingerprint(train, **data):
        return corpora(train, **data)[0].fingerprint

    rows = numbered(20)
    whole, first, rest = write("all.jsonl", rows), write("1.jsonl", rows[:5]), write("2.jsonl", rows[5:])
    table = write("other.csv", "Question,Answer\n" + "".join(f"q{n},a{n}\n" for n in range(20)))
    same = [
        fingerprint(table),
        fingerprint([first, rest]),
        fingerprint(whole, max_length=99, seed=5, valid=rest),
    ]
    assert set(same) == {fingerprint(whole)} == {fingerprint({"path": whole, "weight": 3})}
    different = [
        fingerprint(whole),
        fingerprint([rest, first]),
        fingerprint(write("edited.jsonl", [*rows[:-1], {"prompt": "q19", "response": "a91"}])),
        fingerprint(whole, max_length=8),
        fingerprint(whole, max_per_task=10),
        fingerprint(whole, max_per_task=10, seed=1),
        fingerprint(whole, valid_fraction=0.1),
        fingerprint([{"path": first, "weight": 1}, rest]),
        fingerprint([{"path": first, "weight": 3}, rest]),
    ]
    assert len(set(different)) == len(different)


class Padded(Letters):
    def finish(self, tokens, max_length):
        padding = np.full(max_length - len(tokens), Role.PADDING, dtype=np.uint8)
        return Tokens(np.append(tokens.ids, np.zeros_like(padding)), np.append(tokens.roles, padding))


def test_a_layout_finishes_each_example_after_the_length_limits():
    Path("a.csv").write_text(f"prompt,response\nq,a\n{'q' * 30},a\n")
    train, _ = corpora("a.csv", layout=Padded(), max_length=12)
    assert train.lengths.tolist() == [12, 12]
    assert [train[index].count(Role.PADDING) > 0 for index in range(2)] == [True, False]
