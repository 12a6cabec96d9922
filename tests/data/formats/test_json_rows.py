import json

import pytest

from dstrain.data.formats.record import MAX_NESTING, MAX_ROW_CHARACTERS
from tests.data.samples import numbered, pairs, read, refusal, write

GOOD = '{"prompt": "a", "response": "b"}'


@pytest.mark.parametrize("typed", ["12", "1.50", "1e3", "-0.0", "true", "12345678901234567890123"])
def test_a_number_as_an_answer_stays_as_typed(typed):
    (example,) = read(write("rows.jsonl", f'{{"prompt": "a", "response": {typed}}}'))
    assert example.response == typed
    assert json.loads(json.dumps(example.row))["response"] == json.loads(typed)


def test_nan_is_null():
    name = write("rows.jsonl", '{"instruction": "a", "input": NaN, "output": "b"}')
    assert pairs(name) == [("a", "b")]


def test_files_joined_with_their_byte_order_marks():
    assert pairs(write("rows.jsonl", f"\ufeff{GOOD}\n" * 2)) == [("a", "b")] * 2


def test_empty_rows_are_no_rows():
    name = write("rows.jsonl", f'{{}}\nnull\n{{"prompt": null, "response": ""}}\n{GOOD}')
    assert pairs(name) == [("a", "b")]


def test_an_array_larger_than_the_buffer_keeps_its_rows_and_line_numbers():
    rows = [{"prompt": "é" * (n * 37 % 900), "response": n / 4} for n in range(1, 500)]
    examples = read(write("rows.json", json.dumps(rows, indent=1)))
    assert [example.row for example in examples] == rows
    assert examples[-1].origin == f"rows.json, line {2 + 4 * (len(rows) - 1)}"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a", "response": "b"', "not valid JSON"),
        ('{"prompt": "a", "response": "b",}', "no comma after the last"),
        ('{"prompt": "a", "response": "b"} // a note', "a comment must stand between rows"),
        ('["a", "b"]', "must be a JSON object"),
        ('{"prompt": "a", "prompt": "c", "response": "b"}', "'prompt' twice"),
        ('{"prompt": "a", "response": null}', "'response' has no value"),
        ('{"prompt": {"text": "a"}, "response": "b"}', "'prompt.text'"),
        ('{"prompt": "a\\ud83d", "response": "b"}', "half of a character"),
        ('{"prompt": "a", "response": ' + "9" * 5000 + "}", "too many digits"),
        ('{"prompt": "a", "x": ' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}", "64 levels"),
        ('{"prompt": ' + "[" * 100_000, "64 levels"),
        ('{"prompt": "' + "a" * MAX_ROW_CHARACTERS + '"}', "10,000,000 characters"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_line_is_named_or_skipped(line, cause, caplog):
    name = write("rows.jsonl", f"{GOOD}\n\n{line}\n{GOOD}\n")
    message = refusal(name)
    assert message.startswith("rows.jsonl, line 3: ")
    assert cause in message
    assert "skip_bad_rows" in message
    assert pairs(name, skip_bad_rows=True) == [("a", "b")] * 2
    assert "1 skipped as malformed" in caplog.text


def test_a_bad_first_line_can_be_skipped():
    assert pairs(write("rows.jsonl", f'{{"prompt": "a",\n{GOOD}'), skip_bad_rows=True) == [("a", "b")]


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        (f"{GOOD} {GOOD}]", "a comma is missing"),
        (GOOD, "cut short"),
        ('{"prompt": oops}]', "not valid JSON"),
        ("[" * 100_000, "64 levels"),
        ('{"prompt": "' + "a" * 3 * MAX_ROW_CHARACTERS, "10,000,000 characters"),
    ],
    ids=lambda value: value[:40],
)
def test_a_broken_array_is_never_read_in_part(rest, cause):
    message = refusal(write("rows.json", f"[\n{GOOD},\n{rest}"), skip_bad_rows=True)
    assert message.startswith("rows.json, line 3: ")
    assert cause in message


def test_a_wrapper_with_a_second_array_is_refused():
    name = write("rows.json", json.dumps({"data": numbered(2), "more": numbered(2)}))
    assert "all that the outer object holds" in refusal(name)


@pytest.mark.parametrize(
    "body", ["ROW\n  // ROW\nROW", "[\nROW,\n  // ROW,\nROW\n]", '{"data": [ROW, # ROW\n  ROW]}']
)
@pytest.mark.parametrize("around", ["```json\nBODY\n```", "// exported\n\n# by hand\nBODY\n// the end\n"])
def test_code_fences_and_comments_between_rows_are_passed_over(body, around):
    row = '{"prompt": "# a", "response": "``` // b"}'
    name = write("rows.json", around.replace("BODY", body).replace("ROW", row))
    assert pairs(name) == [("# a", "``` // b")] * 2
