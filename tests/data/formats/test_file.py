import bz2
import datetime
import gzip
import json
import lzma
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xopen import xopen

from tests.data.samples import numbered, pairs, read, refusal, write

TABLE = "prompt,response\na,b\nGrüße,c\n"


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("rows.csv", TABLE, 3),
        ("rows.jsonl", '{"prompt": "a", "response": "b"}\n{"prompt": "Grüße", "response": "c"}', 2),
        ("rows.json", '[{"prompt": "a", "response": "b"},\n{"prompt": "Grüße", "response": "c"}]', 2),
    ],
)
def test_an_unknown_encoding_is_named_as_the_cause(name, text, line):
    message = refusal(write(name, text, "cp1252"))
    assert message.startswith(f"{name}, line {line}: the text is not valid UTF-8")
    assert "data.encoding=cp1252" in message
    assert pairs(name, encoding="cp1252") == [("a", "b"), ("Grüße", "c")]


def test_a_byte_order_mark_outranks_the_setting():
    assert pairs(write("rows.csv", TABLE, "utf-16"), encoding="cp1252")[1] == ("Grüße", "c")


@pytest.mark.parametrize(
    "compress",
    [
        gzip.compress,
        bz2.compress,
        lambda content: bz2.compress(content, 1),
        lzma.compress,
        lambda content: pa.compress(content, "zstd", asbytes=True),
    ],
    ids=["gzip", "bz2", "bz2 at level 1", "xz", "zstd"],
)
@pytest.mark.parametrize("name", ["rows.csv.gz", "rows.csv"])
def test_compressed_files_whole_and_cut_whatever_their_name(compress, name):
    content = compress(TABLE.encode())
    assert pairs(write(name, content)) == [("a", "b"), ("Grüße", "c")]
    assert len(pairs(write(name, content + compress(b"d,e\n")))) == 3
    assert "cut short or damaged" in refusal(write(name, content[:-12]))
    assert "cut short or damaged" in refusal(write(name, content[:10] + b"\xff" * 99))


def test_a_file_that_was_unpacked_but_kept_its_name():
    assert len(pairs(write("rows.csv.gz", TABLE))) == 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("rows.jsonl", "", "is empty"),
        ("rows.json", "[]", "is empty"),
        ("rows.csv", "\ufeff\n", "is empty"),
        ("rows.csv", "prompt,response\n", "is empty"),
        ("rows.xlsx", "PK\x03\x04", "cannot be read as a workbook"),
        ("rows.xls", "<html><table>", "is HTML or XML"),
        ("rows.tar", "rows.csv", "Unpack it"),
        ("rows.zip", "PK\x03\x04", "cut short or damaged"),
        ("rows.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("rows.parquet", "PAR1 and no more", "cut short or damaged"),
        ("rows.parquet", "", "not a Parquet file"),
    ],
)
def test_a_file_without_data_says_why(name, content, cause):
    message = refusal(write(name, content))
    assert message.startswith(name)
    assert cause in message


def test_parquet_types_become_text_and_plain_json():
    columns = {
        "question": ["a", "b"],
        "answer": pa.array([0.1, 2.5], pa.float32()),
        "context": [None, datetime.date(2024, 1, 2)],
        "price": [Decimal("1.50"), None],
        "score": [float("nan"), 1.0],
    }
    pq.write_table(pa.table(columns), "rows.parquet")
    assert pairs("rows.parquet") == [("a", "0.1"), ("b\n\n2024-01-02", "2.5")]
    row = json.loads(json.dumps(read("rows.parquet")[0].row, allow_nan=False))
    assert row == {"question": "a", "answer": 0.1, "context": None, "price": "1.50", "score": None}


def test_a_bad_parquet_row_is_named():
    pq.write_table(pa.Table.from_pylist([*numbered(600), {"prompt": "a", "response": None}]), "rows.parquet")
    assert refusal("rows.parquet").startswith("rows.parquet, row 601: 'response' has no value")


def test_a_stray_carriage_return_does_not_shift_aligned_files():
    write("de", "ei\rns\r\nzwei\r\n")
    write("en", "one\ntw\ro\n")
    assert pairs("de", responses="en") == [("ei\rns", "one"), ("zwei", "tw\ro")]


def test_aligned_files_keep_their_pairs_across_blank_lines():
    write("de", "eins\n\ndrei\nvier\n\n")
    write("en", "one\n\n\nfour")
    assert pairs("de", responses="en") == [("eins", "one"), ("drei", ""), ("vier", "four")]
    Path("en").write_text("one\n")
    assert refusal("de", responses="en").startswith("de has 4 lines, but en has 1.")


def test_zstandard_may_begin_with_a_skippable_frame():
    with xopen("rows.jsonl.zst", "wt") as file:
        file.write('{"prompt": "a", "response": "b"}')
    write("rows.jsonl.zst", b"P*M\x18\x04\x00\x00\x00size" + Path("rows.jsonl.zst").read_bytes())
    assert pairs("rows.jsonl.zst") == [("a", "b")]
