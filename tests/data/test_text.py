import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dstrain.config.instructions import Instructions
from dstrain.data.instructions import InstructedLayout, Prompter
from dstrain.data.tally import ADDED_CHUNK
from dstrain.data.text import chunks
from dstrain.data.tokens import Role, Tokens
from dstrain.errors import UserError
from tests.data.samples import Letters, corpora, numbered, spelt, write


class TextLetters(Letters):
    takes_text = True

    def _spans(self, example):
        spans = list(super()._spans(example))
        return [spans[0], *spans[-2:]] if example.is_text else spans


def document(length, start=1):
    return Tokens.join(([0] * start, Role.FRAME), (range(10, 10 + length), Role.RESPONSE), ([2], Role.END))


@given(st.integers(1, 200), st.integers(1, 2), st.integers(4, 40), st.booleans())
def test_chunks_are_few_even_and_lose_no_token(length, start, max_length, closed):
    whole = document(length, start)
    cut = chunks(whole, max_length, closed)
    assert np.concatenate([chunk.ids[chunk.answer] for chunk in cut]).tolist() == whole.ids[start:].tolist()
    assert [chunk.count(Role.END) for chunk in cut] == [0] * (len(cut) - 1) + [1]
    assert all(chunk.ids[:start].tolist() == [0] * start for chunk in cut)
    lengths = [len(chunk) for chunk in cut]
    assert max(lengths) <= min(max_length, min(lengths) + 1)
    assert len(cut) == math.ceil((length + (not closed)) / (max_length - start - closed))
    if closed:
        assert all(chunk.ids[-1] == 2 and chunk.count(Role.RESPONSE) for chunk in cut)


def test_a_limit_without_room_for_text_is_refused():
    with pytest.raises(UserError, match="no room for any text"):
        chunks(document(5), 2, closed=True)


def test_a_long_document_is_cut_and_counted_whatever_the_other_limits():
    write("a.jsonl", [{"text": "abcdefghij"}, {"text": "xy"}, {"id": 3, "text": " "}])
    train, _ = corpora("a.jsonl", 6, TextLetters(), overlong="fail", max_response_length=1)
    assert spelt(train) == ["^abcd", "^efgh", "^ij$", "^xy$"]
    assert train.counts == {ADDED_CHUNK: 2, "dropped: the text is empty": 1}
    assert [train.example(index).response for index in range(4)] == ["abcd", "efgh", "ij", "xy"]
    assert (train.example(1).origin, train.example(1).is_text) == ("a.jsonl, line 1, chunk 2", True)


def test_the_hold_out_takes_whole_documents():
    write("a.jsonl", [{"text": letter * 20} for letter in "abcdefghij"])
    train, valid = corpora("a.jsonl", 8, TextLetters(), valid_fraction=0.25)
    assert set("".join(spelt(train))) & set("".join(spelt(valid))) == {"^", "$"}
    assert (len(train), len(valid)) == (21, 9)


def test_text_is_left_out_of_the_examples_to_generate_from():
    write("a.jsonl", [{"text": "abc"}, *numbered(2)])
    train, _ = corpora([write("b.txt", "xyz"), "a.jsonl"], layout=TextLetters())
    assert [example.prompt for example in train.first_examples(3)] == ["q0", "q1"]
    assert train.first_indices(3) == [0, 1, 2]


def test_a_layout_that_does_not_take_text_refuses_it_even_after_one_that_does():
    write("a.jsonl", [*numbered(1), {"text": "abc"}])
    assert len(corpora("a.jsonl", layout=TextLetters())[0]) == 2
    with pytest.raises(UserError, match="line 2: the row is plain text"):
        corpora("a.jsonl")
    assert corpora("a.jsonl", skip_bad_rows=True)[0].summary == "1 example; 1 skipped as malformed"


def test_text_neither_gets_nor_gives_exemplars():
    write("a.jsonl", [{"text": "abc"}, *numbered(1)])
    layout = InstructedLayout(TextLetters(), Prompter(Instructions(positives=1)), 512)
    assert spelt(corpora("a.jsonl", layout=pickle.loads(pickle.dumps(layout)))[0]) == ["^abc$", "^q0|a0$"]
