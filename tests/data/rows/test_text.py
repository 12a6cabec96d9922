import pandas as pd
import pytest

from dstrain.errors import UserError
from tests.data.samples import pairs, read, refusal, write

DOCUMENTS = ["One, two and three.", 'She said "no"; he left.', "Four\n\n| input | output |\nfive"]
LINES = ["It rained, and rained, and rained.", "The end", "Text", "A sign, with text, and more, hung there"]


def texts(source, **options):
    examples = read(source, **options)
    assert all(example.is_text and not example.prompt for example in examples)
    return [example.response for example in examples]


@pytest.mark.parametrize("others", [{}, {"id": [1, 2, 3], "source": ["web"] * 3}])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_text_column_is_plain_text_in_any_format(name, others, caplog):
    frame = pd.DataFrame({**others, "Text": DOCUMENTS})
    match name:
        case "a.jsonl":
            write(name, frame.to_dict("records"))
        case "a.csv":
            frame.to_csv(name, index=False)
        case _:
            frame.to_parquet(name)
    assert texts(name) == DOCUMENTS
    assert not caplog.messages


@pytest.mark.parametrize(
    "target",
    ["label", "summary", "goldLabel", "airline_sentiment", "target", "prompt", "input", "choices", "y"],
)
def test_a_labelled_table_is_refused_until_its_text_column_is_named(target):
    write("a.csv", f"text,{target}\nfine,1\n")
    message = refusal("a.csv")
    assert f"would leave out '{target}'" in message and "columns.text=text" in message
    assert texts("a.csv", **{"columns.text": "text"}) == ["fine"]


def test_a_column_that_might_be_a_target_gets_a_warning(caplog):
    assert texts(write("a.csv", "id,text,urteil\n1,gut,ja\n2,schlecht,nein\n")) == ["gut", "schlecht"]
    [warning] = caplog.messages
    assert "without urteil" in warning


def test_other_layouts_come_first():
    write("a.jsonl", [{"instruction": "a", "output": "b", "text": "### a b"}])
    assert pairs("a.jsonl") == [("a", "b")]
    write("b.csv", "text,label\na,b\n")
    assert pairs("b.csv", **{"columns.prompt": "text", "columns.response": "label"}) == [("a", "b")]
    assert pairs(write("c.csv", "Text\nprompt,response\na,b\n")) == [("a", "b")]


def test_a_cell_that_says_text_is_no_header():
    assert "The columns are: frage, typ." in refusal(write("a.csv", "frage,typ\nWie?,text\nWo?,bild\n"))


def test_the_text_column_may_have_any_name_or_be_ruled_out():
    write("a.csv", "entry,sequence,task\nP1,MKV,yeast\n")
    [example] = read("a.csv", **{"columns.text": "sequence"})
    assert (example.response, example.task, example.is_text) == ("MKV", "yeast", True)
    assert "columns.text=NAME" in refusal("a.csv")
    assert "has no 'sequenz'" in refusal("a.csv", **{"columns.text": "sequenz"})
    assert "has no prompt" in refusal("a.csv", **{"columns.text": "sequence", "columns.prompt": "entry"})
    assert texts(write("b.csv", "P1,MKV\n"), header=False, **{"columns.text": "2"}) == ["MKV"]
    assert "as the prompt" in refusal(write("c.jsonl", [{"text": "a"}]), **{"columns.text": "none"})


@pytest.mark.parametrize("options", [{}, {"columns.text": "text"}])
def test_text_is_no_prompt_to_generate_from(options):
    with pytest.raises(UserError, match="no column is recognised as the prompt"):
        read(write("a.jsonl", [{"text": "a"}]), need_response=False, **options)


def test_a_txt_file_of_prose_has_a_document_on_each_line():
    write("a.txt", "\n\n".join(LINES))
    assert texts("a.txt") == texts("a.txt", **{"columns.text": "sequence"}) == LINES
    assert [example.prompt for example in read("a.txt", need_response=False)] == LINES
    assert texts(write("b.txt", "text\n" + "\n".join(LINES))) == LINES


@pytest.mark.parametrize("table", ["de\ten\nja\tyes\n", "de;en\nja;yes\n", "Reviews\ntext,label\ngood,1\n"])
def test_a_table_in_a_txt_file_is_not_taken_for_prose(table):
    assert "no column is recognised as the prompt" in refusal(write("a.txt", table))


def test_prose_that_looks_like_a_table_can_be_declared():
    write("a.txt", "Yes, sir\nNo, madam\n")
    assert "columns.text=text" in refusal("a.txt")
    assert texts("a.txt", **{"columns.text": "text"}) == ["Yes, sir", "No, madam"]
