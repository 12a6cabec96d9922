"""What a small compressed file may expand to, in each reader."""

import gzip
import json
import random
import tracemalloc
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dstrain.data.formats import arrow_limits, expansion
from dstrain.data.formats.record import MAX_ROW_CHARACTERS
from tests.data.formats.packing import workbook, zipped
from tests.data.samples import pairs, refusal, write

TOO_LONG = "more than 10,000,000 characters"
EXPANDS = "and 100 times its size, which is the limit"
HUGE = {"prompt": ["a", "a" * 3_000_000], "response": ["b", "b"]}


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(expansion, "MAX_BYTES", 1_000_000)
    monkeypatch.setattr(arrow_limits, "MAX_BYTES", 1_000_000)


@pytest.mark.parametrize(
    ("name", "start", "options"),
    [
        ("rows.jsonl", '{"prompt": "', {}),
        ("rows.json", '[{"prompt": "', {}),
        ("rows.csv", "prompt,response\n", {}),
        ("rows.tsv", 'prompt\tresponse\n"', {}),
        ("rows.txt", "A line.\n", {}),
        ("rows.de", "eins\n", {"responses": "rows.de.zst"}),
        ("task1.json", '{"Definition": ["x"], "Instances": [{"input": "', {}),
        ("task2.json", '{"Positive Examples": [], "Definition": ["', {}),
    ],
)
def test_a_row_of_ten_gigabytes_is_refused_in_bounded_memory(name, start, options):
    write(f"{name}.zst", zstd(start.encode()) + 1000 * zstd(b"a" * MAX_ROW_CHARACTERS))
    tracemalloc.start()
    try:
        assert TOO_LONG in refusal(f"{name}.zst", **options)
        assert tracemalloc.get_traced_memory()[1] < 30 * MAX_ROW_CHARACTERS
    finally:
        tracemalloc.stop()


def test_a_zip_member_has_the_limit_of_its_format(low_limit):
    assert TOO_LONG in refusal(zipped("a.zip", {"a.jsonl": '{"prompt": "' + "a" * 11_000_000}))
    assert EXPANDS in refusal(zipped("b.zip", {"a.txt": "a" * 1_100_000}, zipfile.ZIP_LZMA))


def test_a_task_file_is_read_an_instance_at_a_time():
    about = {"Definition": "x", "Categories": [], "Positive Examples": [], "Negative Examples": []}
    text = json.dumps(about | {"Instances": [{"input": "a", "output": None}]})
    assert refusal(write("task1.json", text[:-2] + ", never parsed")).startswith("task1.json, instance 1: ")
    assert "cut short" in refusal(write("task1.json", text[:-1]), skip_bad_rows=True)
    assert "lacks the key 'Definition'" in refusal(write("task1.json", '{"Instances": []}'))


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_a_huge_parquet_cell(use_dictionary, low_limit):
    pq.write_table(pa.table(HUGE), "rows.parquet", compression="zstd", use_dictionary=use_dictionary)
    assert refusal("rows.parquet").startswith("rows.parquet: the column 'prompt' expands to more than")


def test_many_ordinary_rows_may_compress_well(low_limit):
    rows = pa.table({"prompt": ["a" * 2000] * 1000, "response": ["b"] * 1000})
    pq.write_table(rows, "rows.parquet", compression="zstd", use_dictionary=False)
    assert len(pairs("rows.parquet")) == 1000


def test_a_long_value_that_many_parquet_rows_share_is_decoded_for_a_few_at_a_time(low_limit):
    text = random.Random(0).randbytes(150_000).hex()
    pq.write_table(pa.table({"prompt": pa.DictionaryArray.from_arrays([0] * 2000, [text])}), "rows.parquet")
    assert arrow_limits.batch_rows("rows", pq.read_metadata("rows.parquet").row_group(0)) == 3


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_huge_arrow_cell(new, codec, low_limit):
    def written(rows):
        with new("rows.arrow", rows.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as writer:
            writer.write_table(rows)
        return "rows.arrow"

    assert pairs(written(pa.table(HUGE)[:1])) == [("a", "b")]
    assert EXPANDS in refusal(written(pa.table(HUGE)))


def test_a_huge_cell_in_a_binary_file_that_is_compressed_as_a_whole(low_limit):
    rows = pa.table(HUGE)
    pq.write_table(rows, "rows.parquet", compression="none")
    with pa.ipc.new_stream("rows.arrow", rows.schema) as writer:
        writer.write_table(rows)
    for name in ("rows.parquet", "rows.arrow"):
        assert len(pairs(name)) == 2
        assert EXPANDS in refusal(write(f"{name}.gz", gzip.compress(Path(name).read_bytes())))


def test_an_over_long_row_within_the_limit_can_be_skipped():
    rows = {"prompt": ["a" * MAX_ROW_CHARACTERS, "a"], "response": ["b", "b"]}
    pq.write_table(pa.table(rows), "rows.parquet", compression="zstd")
    with zipfile.ZipFile(workbook(Data=[list(rows), ["LONG", "b"], ["a", "b"]])) as book:
        members = {
            name: book.read(name).replace(b"LONG", rows["prompt"][0].encode()) for name in book.namelist()
        }
    for name in ("rows.parquet", zipped("book.xlsx", members)):
        assert TOO_LONG in refusal(name)
        assert pairs(name, skip_bad_rows=True) == [("a", "b")]


def test_a_workbook_that_expands(low_limit):
    assert EXPANDS in refusal(zipped("a.xlsx", {"xl/sharedStrings.xml": "a" * 2_000_000}))
    shared = {
        "xl/sharedStrings.xml": f"<sst><si><t>b</t></si><si><t>{'a' * 30_000}</t></si></sst>",
        "xl/worksheets/sheet1.xml": "".join(f'<c r="A{n}" t="s"><v>1</v></c>' for n in range(1, 99)),
    }
    assert EXPANDS in refusal(zipped("b.xlsx", shared))


def test_a_stray_cell_far_out_is_refused_but_a_mere_format_is_not():
    book = openpyxl.load_workbook(workbook(Data=[["prompt", "response"], ["a", "b"]]))
    book.active["BZ1000000"].number_format = "0.00"
    book.save("book.xlsx")
    assert pairs("book.xlsx") == [("a", "b")]
    book.active["BZ1000000"] = 1
    book.save("book.xlsx")
    assert "reaches to column BZ and row 1,000,000" in refusal("book.xlsx")
