import datetime
import gzip
from pathlib import Path

import openpyxl
import pytest

from tests.data.formats.packing import workbook, zipped
from tests.data.samples import pairs, read, refusal, write

HEADER = ["prompt", "response"]


def test_values_come_out_as_the_sheet_shows_them():
    shown = [
        (3.0, "3"),
        (0, "0"),
        (0.1 + 0.2, "0.3"),
        (-0.00001, "-0.00001"),
        (123456789012345, "123456789012345"),
        (True, "TRUE"),
        (False, "FALSE"),
        (datetime.date(2024, 1, 2), "2024-01-02"),
        (datetime.datetime(2024, 1, 2, 9, 30), "2024-01-02 09:30"),
        (datetime.time(9, 0, 5), "09:00:05"),
        (datetime.timedelta(hours=30), "30:00:00"),
        ("#N/A", "#N/A"),
        ("007", "007"),
        (" two_x000D_\nlines ", " two\nlines "),
        (None, ""),
    ]
    name = workbook(Data=[HEADER, *(["q", value] for value, _ in shown)])
    assert pairs(name) == [("q", text) for _, text in shown]


def test_numbers_keep_their_format():
    shown = [
        (0.5, "0%", "50%"),
        (0.07125, "0.00%", "7.13%"),
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (1.5, "0.0##", "1.5"),
        (1234567, "#,##0", "1,234,567"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-3, "#,##0.00_);[Red](#,##0.00)", "(3.00)"),
        (3, "#,##0.00\\ [$€-407]", "3.00 €"),
        (3, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$3.00"),
        (12, '0" %"', "12 %"),
        (0.25, "# ?/?", "0.25"),
        ("text", "0.00", "text"),
    ]
    rows = [[None, *HEADER], *([None, "q", value] for value, _, _ in shown)]
    book = openpyxl.load_workbook(workbook(Empty=[], Data=rows))
    for number, (_, code, _) in enumerate(shown, 2):
        book["Data"].cell(number, 3).number_format = code
    book.save("book.xlsx")
    assert pairs("book.xlsx") == [("q", text) for _, _, text in shown]


def test_titles_margins_empty_rows_and_repeated_headers():
    header = [None, "Question ", "Answer"]
    rows = [[], ["Quiz", 2024], [], header, [None, "a", "b"], [" "], header, [None, "c", "d", "check this"]]
    examples = read(workbook(Quiz=rows))
    assert [(example.prompt, example.response) for example in examples] == [("a", "b"), ("c", "d")]
    assert examples[1].origin == "book.xlsx, sheet Quiz, row 8"
    assert examples[1].row["4"] == "check this"


def test_the_tables_settings_apply():
    name = workbook(Data=[["Frage", "Antwort"], ["a", "b"]])
    assert pairs(name, columns={"prompt": "frage", "response": "antwort"}) == [("a", "b")]
    assert pairs(name, header=False) == [("Frage", "Antwort"), ("a", "b")]
    assert "row 1: 2 columns are called 'prompt'" in refusal(workbook(Data=[["prompt", *HEADER], [1, 2, 3]]))


def test_a_cell_merged_over_rows_belongs_to_each():
    rows = [["context", *HEADER], ["c", "q1", "a1"], [None, "q2", "a2"], [None, "q3", "a3"]]
    name = workbook(Data=rows, merged=["A2:A3"])
    assert pairs(name) == [("q1\n\nc", "a1"), ("q2\n\nc", "a2"), ("q3", "a3")]


def test_several_sheets_of_data_need_a_choice():
    name = workbook(train=[HEADER, ["a", "b"]], empty=[], test=[HEADER, ["c", "d"]])
    assert refusal(name).startswith("book.xlsx has data on the sheets 'train', 'test'. Choose one")
    assert pairs(name, sheet="test") == [("c", "d")]
    assert "no sheet 'dev'. Its sheets are 'train', 'empty', 'test'" in refusal(name, sheet="dev")
    assert "is empty" in refusal(name, sheet="empty")


def test_a_sheet_of_notes_is_named_and_an_empty_one_is_not(caplog):
    name = workbook(Notes=[["Made in May"]], Data=[HEADER, ["a", "b"]], Sheet3=[])
    assert pairs(name, sheet="Data") == [("a", "b")]
    assert not caplog.text
    assert pairs(name) == [("a", "b")]
    assert "the sheet 'Data' of book.xlsx is read, without 'Notes', where" in caplog.text


def test_a_workbook_is_told_by_content_wherever_it_is():
    content = Path(workbook(Data=[HEADER, ["a", "b"]])).read_bytes()
    names = [
        write("a.csv", content),
        write("a.gz", gzip.compress(content)),
        zipped("a.zip", {"a.xlsx": content}),
    ]
    assert [pairs(name) for name in names] == [[("a", "b")]] * 3
    assert "cannot be read as a workbook" in refusal(write("cut.xlsx", content[:-99]))
    assert "is a zip archive, and no workbook" in refusal(zipped("b.xlsx", {"a.csv": "prompt"}))


@pytest.mark.parametrize("repeats", [2, 1_000_000_000])
def test_open_document(repeats):
    def row(*cells):
        return f"<table:table-row>{''.join(cells)}</table:table-row>"

    def text(value):
        return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'

    gap = f'<table:table-row table:number-rows-repeated="{repeats}"><table:table-cell/></table:table-row>'
    three = '<table:table-cell office:value-type="float" office:value="3"/>'
    rows = row(text("prompt"), text("response")) + row(text("a"), three) + gap
    members = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest:manifest/>",
        "content.xml": f'<table:table table:name="S">{rows}</table:table>',
    }
    assert pairs(zipped("book.ods", members)) == [("a", "3")]


def test_a_formula_without_a_result_is_named(caplog):
    rows = [["instruction", "input", "output"], ["Join", '=CONCATENATE("1","2")', "12"], ["Add", "=1+1", "2"]]
    assert pairs(workbook(rows=rows)) == [("Join", "12"), ("Add", "2")]
    assert "book.xlsx has formulas without a saved result (2, the first in B2)" in caplog.text
