"""A part's blocks can be skipped without parsing them, and each can be read alone."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dstrain.config.data import Source
from dstrain.data.formats import arrow, json_rows, lines, table
from dstrain.data.formats.record import BLOCK_SIZE, MAX_ROW_CHARACTERS
from dstrain.data.parts import find_parts
from dstrain.data.rows.interpreter import Interpreter
from dstrain.errors import UserError
from tests.data.samples import pairs, refusal, write

ROWS = [{"prompt": f"q{n}", "response": f"{n} " + "word " * (n % 70)} for n in range(3000)]


def blocks(path, **options):
    source = Source(path=path, **options)
    (part,) = find_parts(source, "train")
    return part.blocks(Interpreter(source, need_response=True))


def written(name):
    """Write ROWS, and return the source's settings, the rows to expect and the origin of the last."""
    prompts, responses = ("\r\n".join(row[key] for row in ROWS) for key in ("prompt", "response"))
    match name:
        case "rows.jsonl":
            write(name, ROWS)
        case "rows.json":
            write(name, json.dumps(ROWS).replace("}, ", "},\n"))
        case "rows.txt":
            write(name, responses)
            return {}, [{"text": row["response"]} for row in ROWS], "line 3000"
        case "rows.de":
            write(name, prompts)
            return {"responses": write("rows.en", responses)}, ROWS, "line 3000"
        case "rows.csv":
            write(name, "prompt,response\n" + "".join('{prompt},"{response}"\n'.format(**r) for r in ROWS))
            return {}, ROWS, "line 3001"
        case "rows.parquet":
            pq.write_table(pa.Table.from_pylist(ROWS), name, row_group_size=1100)
            return {}, ROWS, "row 3000"
    return {}, ROWS, "line 3000"


@pytest.mark.parametrize(
    "name", ["rows.jsonl", "rows.json", "rows.txt", "rows.de", "rows.csv", "rows.parquet"]
)
def test_blocks_read_by_two_workers_give_each_row_once(name):
    options, expected, last = written(name)
    sizes = [block.size for block in blocks(name, **options)]
    assert len(sizes) > 2
    assert all(BLOCK_SIZE / 2 <= size <= 2 * BLOCK_SIZE for size in sizes[:-1])
    read = {
        index: list(block.records())
        for worker in (1, 0)
        for index, block in enumerate(blocks(name, **options))
        if index % 2 == worker
    }
    records = [record for index in range(len(sizes)) for record in read[index]]
    assert [record.row for record in records] == expected
    assert records[-1].origin == f"{name}, {last}"


@pytest.mark.parametrize(
    ("name", "module", "parser"),
    [
        ("rows.jsonl", json_rows, "_parse_line"),
        ("rows.txt", lines, "_record"),
        ("rows.de", lines, "_record"),
        ("rows.csv", table, "_as_row"),
        ("rows.parquet", arrow, "_with_short_floats"),
    ],
)
def test_skipping_builds_no_row(name, module, parser, monkeypatch):
    options, _, _ = written(name)
    monkeypatch.delattr(module, parser)
    total = sum(block.size for block in blocks(name, **options))
    assert total == pytest.approx(sum(len(row["response"]) for row in ROWS), rel=0.25)


def test_skipping_stops_at_an_endless_line():
    letters = gzip.compress(b"a" * MAX_ROW_CHARACTERS, 1)
    name = write("rows.jsonl.gz", gzip.compress(b"{}\n") + 3 * letters + b"never reached")
    with pytest.raises(UserError, match="line 2: the row has more than 10,000,000 characters"):
        list(blocks(name))


def test_an_over_long_line_does_not_shift_aligned_files():
    write("de", f"eins\n{'z' * 11_000_000}\ndrei\n")
    write("en", "one\ntwo\nthree\n")
    assert refusal("de", responses="en").startswith("de, line 2: the row has more than 10,000,000")
    assert pairs("de", responses="en", skip_bad_rows=True) == [("eins", "one"), ("drei", "three")]
