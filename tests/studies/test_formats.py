"""Users' text stays text in every format of a comparison."""

import csv
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from dstrain.studies.tables.comparison import Comparison
from dstrain.studies.tables.escaping import for_latex, visible

PIECES = [
    *"|`*_\\<>&[]~$#%^{}=+-@\"',; \t\r\n\0\x1b\x9b\u202e\udc80aé語1",
    "<b>",
    "&amp;",
    "[red]",
    "](x)",
    "\\|",
]
NASTY = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join)


def table(text):
    """One in which `text` is a run's name, a key, its value, a score's name and a note."""
    difference = {"n": 2, "mean": -0.5, "interval": [-0.75, -0.25], "p": 0.0004, "test": "paired"}
    cell = {"n": 2, "mean": -1.5, "interval": [-2.5, -0.5], "bootstrap": None, "difference": None}
    first = {"name": "first", "labels": {text: "-1"}, "settings": {text: -1}, "n": 2, "is_baseline": True}
    second = {"name": text, "labels": {text: text}, "settings": {text: text}, "n": 2, "is_baseline": False}
    rows = [first | {"scores": {text: cell}}, second | {"scores": {text: cell | {"difference": difference}}}]
    return Comparison([text], [text], rows, text, {}, [f"Note {text}."])


@given(NASTY)
def test_markdown_reads_back_as_the_same_text(text):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(table(text).render("markdown"))
    inlines = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inlines for child in children} == {"text"}
    cells, shown = (
        ["".join(child.content for child in children) for children in inlines],
        visible(text).strip(),
    )
    assert cells[:7] == ["runs", shown, "n", shown, "Δ", "p", "test"]
    assert cells[14:21] == [shown, shown, "2", "-1.500 ± 1.000", "-0.500 ± 0.250", "<0.001", "paired, n=2"]
    assert cells[-1] == f"Note {visible(text)}."


@given(NASTY)
def test_csv_reads_back_with_no_formula_and_with_numbers_as_numbers(text):
    header, first, second = csv.reader(io.StringIO(table(text).render("csv"), newline=""))
    assert len(header) == len(first) == len(second)
    assert first[:7] == ["first", "-1", "2", "-1.5", "-2.5", "-0.5", "2"]
    assert second[7:] == ["-0.5", "-0.75", "-0.25", "2", "0.0004", "paired"]
    shown = "\n".join(map(visible, text.split("\n")))
    assert second[0] == second[1] == header[1] and second[0] in (shown, f"'{shown}")
    for cell in (*header, *second):
        if cell.lstrip().startswith(tuple("=+-@")):
            float(cell)


@given(NASTY)
def test_text_has_a_line_for_each_row_and_no_control_character(text):
    lines = table(text).render("text").split("\n")
    assert lines[3] == "" and lines[2].startswith(visible(text)) and all(map(str.isprintable, lines))
    assert json.loads(table(text).render("json").encode())["rows"][1]["name"] == text


@given(NASTY)
def test_latex_has_no_special_character_but_its_own(text):
    body = table(text).render("latex").partition("\\midrule\n")[2].splitlines()
    assert body[2:] == [r"\bottomrule", r"\end{tabular}"]
    cells = body[1].removesuffix(r" \\").split(" & ")
    ours = r"\\[&%$#_{}]|\\text[a-z]+\{\}|\{[][*]?\}|\$(-|\\pm)\$"
    assert len(cells) == 7 and not re.search(r"[][\\&%$#_{}~^<>|`*]", re.sub(ours, "", "".join(cells)))


@pytest.mark.parametrize(
    ("text", "latex"),
    [
        ("rouge_l 50%", r"rouge\_l 50\%"),
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("-1.5 ± 2", r"$-$1.5 $\pm$ 2"),
        ("a--b", "a-{}-b"),
    ],
)
def test_latex_by_hand(text, latex):
    assert for_latex(text) == latex


def test_control_characters_are_spelt_out():
    assert visible("a\n\x1b[2J\u202e語") == r"a\n\x1b[2J\u202e語"
