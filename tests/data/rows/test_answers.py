"""Several right answers in one cell, and blank ones."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dstrain.data.example import Example
from dstrain.data.rows.cells import structured
from dstrain.errors import UserError
from dstrain.evaluation.answers import right_choices
from dstrain.evaluation.metrics import METRICS, score
from tests.data.samples import corpora, pairs, read, refusal, spelt, write


def table(*answers, column="answer"):
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["question", column], *(["q", answer] for answer in answers)])
    return "rows.csv"


def scores(name, metrics, **options):
    examples = read(name, **options)
    return score(metrics, [example.row["prediction"] for example in examples], examples)


@pytest.mark.parametrize(
    "cell",
    [
        '["Bern", "Berne"]',
        "['Bern', 'Berne']",
        "['Bern' 'Berne']",
        "['Bern'\n \"Berne\"]",
        "['Bern' '' nan None 'Berne']",
        "array(['Bern', 'Berne'], dtype=object)",
        "array(['Bern',\n       'Berne'], dtype='<U5')",
        "[np.str_('Bern'), np.str_('Berne')]",
        "{'text': array(['Bern', 'Berne'], dtype=object), 'answer_start': array([3, 9], dtype=int32)}",
    ],
)
def test_a_list_in_a_cell_is_warned_about_until_the_setting_decides(cell, caplog):
    name = table(cell, cell)
    (example, _) = read(name, answer_lists=True)
    assert (example.response, example.references) == ("Bern", ("Bern", "Berne"))
    assert pairs(name, answer_lists=False) == [("q", cell)] * 2
    assert not caplog.text
    assert pairs(name) == [("q", cell)] * 2
    assert caplog.text.count("data.answer_lists=true") == 1
    assert read(table(cell, column="references"))[0].references == ("Bern", "Berne")


@pytest.mark.parametrize(
    "cell",
    ["[citation needed]", "[1] [2]", "[3-4]", '{"city": "Bern"}', '[{"a": 1}]', "[[1], [2]]", "['a'] or b"],
)
def test_other_answers_in_brackets_stay_text(cell, caplog):
    assert pairs(table(cell)) == pairs(table(cell), answer_lists=True) == [("q", cell)]
    assert not caplog.text


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("['a' 'b' ... 'z']", "shortened"), ("[“a”, “b”]", "cannot be read as one"), ("[]", "lists no answer")],
)
def test_a_list_that_cannot_be_read_is_a_bad_row(cell, cause):
    assert cause in refusal(table(cell), answer_lists=True)


@given(st.lists(st.text("ab'\" ,\\\n[]()é", max_size=30) | st.just("array(nan, dtype=object)"), max_size=6))
def test_lists_read_back_as_python_and_numpy_print_them(texts):
    array = np.array(texts, dtype=object)
    assert [structured(printed) for printed in (str(texts), str(array), repr(array))] == [texts] * 3


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_data_frame_with_lists_trains_on_the_first_and_scores_with_all(kind):
    answers = [kind(["Bern", "Berne"]), kind([8, 9])]
    frame = pd.DataFrame({"question": ["a", "b"], "answer": answers, "prediction": ["Berne", "9"]})
    frame.to_csv("rows.csv")
    assert spelt(corpora("rows.csv", answer_lists=True)[0]) == ["^a|Bern$", "^b|8$"]
    assert scores("rows.csv", ["exact_match"], answer_lists=True) == {"exact_match": 100}


def test_a_conversation_as_numpy_prints_it():
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    pd.DataFrame({"messages": [np.array(turns)]}).to_csv("rows.csv", index=False)
    assert pairs("rows.csv") == [("a", "b")]


def test_answers_in_numbered_columns_are_warned_about(caplog):
    name = write("rows.csv", "Question,Answer,Answer 2,answer_id\nq,Bern,Berne,7\n")
    assert pairs(name, columns={"references": "none"}) == [("q", "Bern")]
    assert not caplog.text
    read(name)
    assert "only 'Answer' counts as an answer, not Answer 2." in caplog.text


def test_blank_references_score_as_missing_ones():
    def rows(padding):
        said = {
            "a ferry leaves the island at noon": "",
            "she keeps bees behind the barn": "she keeps bees behind",
        }
        return [
            {"prompt": "q", "references": [right, padding], "prediction": own} for right, own in said.items()
        ]

    expected = scores(write("null.jsonl", rows(None)), METRICS)
    assert (expected["exact_match"], expected["bleu"]) == (0, pytest.approx(100 * np.exp(1 - 13 / 4)))
    assert scores(write("blank.jsonl", rows("")), METRICS) == expected
    assert scores(write("space.jsonl", rows(" ")), METRICS) == expected


@pytest.mark.parametrize("answer", [{"response": ""}, {"response": [" ", ""]}, {"references": [""]}])
def test_no_prediction_matches_a_row_without_an_answer(answer):
    name = write("rows.jsonl", [{"prompt": "q", "prediction": "", **answer}])
    assert set(scores(name, METRICS).values()) == {0}


def test_a_row_without_an_answer_does_not_lift_the_brevity_penalty():
    examples = [Example("q", "a ferry leaves the small island at noon on each day"), Example("q", "")]
    short = "a ferry leaves the"
    assert score(["bleu"], [short, "x y z"], examples) == score(["bleu"], [short], examples[:1])


def test_blanks_among_answers_give_way_and_are_no_right_choice():
    assert pairs(write("rows.jsonl", [{"prompt": "q", "response": ["", "b"]}])) == [("q", "b")]
    assert score(["exact_match"], ["b"], [Example("q", "b", references=("",))]) == {"exact_match": 100}
    with pytest.raises(UserError, match="none of the choices"):
        right_choices(Example("q", "", choices=("a", "")))
