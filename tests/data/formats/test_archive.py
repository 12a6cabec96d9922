import gzip
import json
import shutil
import zipfile
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dstrain.config.data import Source
from dstrain.data.parts import find_parts
from tests.data.formats.packing import zipped
from tests.data.samples import corpora, numbered, pairs, read, refusal, spelt, write

MACOS = {"__MACOSX/set/._train.jsonl": b"\0\5", "set/.DS_Store": b"\0"}


def test_an_archive_of_one_file_is_that_file(caplog):
    name = zipped("a.zip", {"test.data": numbered(1), "README.md": "Hi", **MACOS})
    assert spelt(corpora(name)[0]) == ["^q0|a0$"]
    assert read(name)[0].origin == "a.zip/test.data, line 1"
    assert "not read" not in caplog.text


@pytest.mark.parametrize("top", ["", "set/", "./"])
def test_an_archive_has_splits_and_subsets_as_a_folder_does(top, caplog):
    pq.write_table(pa.Table.from_pylist(numbered(1, "p")), "rows.parquet")
    members = {
        "de/train-2.parquet": Path("rows.parquet").read_bytes(),
        "de/train-1.csv.gz": gzip.compress(b"prompt,response\nc0,a0\n"),
        "dev.jsonl": numbered(1, "v"),
        "more.xml": "<rows/>",
        "more.zip": "",
    }
    name = zipped("train_test.zip", {top + member: content for member, content in members.items()} | MACOS)
    train, valid = corpora(name, valid=name)
    assert (spelt(train), spelt(valid)) == (["^c0|a0$", "^p0|a0$"], ["^v0|a0$"])
    assert "not read: more.xml, more.zip." in caplog.text
    assert pairs(name, subset="de") == [("c0", "a0"), ("p0", "a0")]


def test_an_archive_in_a_folder_keeps_its_splits():
    zipped("set/train_test.zip", {"train.jsonl": numbered(1, "a"), "test.jsonl": numbered(1, "t")})
    zipped("set/dev.zip", {"rows.jsonl": numbered(1, "v")})
    write("set/z.jsonl", numbered(1, "z"))
    train, valid = corpora("set", valid="set")
    assert (spelt(train), spelt(valid)) == (["^a0|a0$", "^z0|a0$"], ["^v0|a0$"])
    assert pairs("set") == [("t0", "a0")]


def test_a_zipped_superni_folder():
    for name in ("task1_add", "task2_test"):
        task = {"Instances": [{"input": name, "output": ["x"]}], "Definition": ["Add."], "Year": 2022}
        write(f"ni/tasks/{name}.json", json.dumps(task))
    write("ni/splits/default/test_tasks.txt", "task1_add\n")
    (example,) = read(shutil.make_archive("ni", "zip", base_dir="ni"))
    assert (example.task, example.instance, example.card.definition) == ("task1_add", "task1_add", "Add.")


def test_aligned_files_in_archives():
    prompts, responses = zipped("de.zip", {"a.de": "eins\nzwei"}), zipped("en.zip", {"a.en": "one\ntwo"})
    assert pairs(prompts, responses=responses) == [("eins", "one"), ("zwei", "two")]
    assert "holds 2 files" in refusal(zipped("both.zip", {"a.de": "x", "a.en": "y"}), responses=responses)


def test_finding_parts_leaves_no_archive_open():
    parts = find_parts(Source(path=zipped("a.zip", {"a.csv": "", "b.csv": ""})), "train")
    assert [part.files for part in parts] == [[Path("a.zip")]]
    assert not [file for file in psutil.Process().open_files() if file.path.endswith("a.zip")]


@pytest.mark.parametrize(
    ("offset", "value", "cause"), [(8, 1, "password"), (10, 9, "Deflate64"), (16, 0, "cut short or damaged")]
)
def test_a_member_that_cannot_be_unpacked(offset, value, cause):
    content = bytearray(Path(zipped("a.zip", {"a.jsonl": numbered(2)})).read_bytes())
    content[content.index(b"PK\1\2") + offset] = value  # the flags, the method and the checksum
    message = refusal(write("a.zip", bytes(content)))
    assert message.startswith("a.zip/a.jsonl ")
    assert cause in message


def test_two_members_of_one_name_are_refused():
    with (
        zipfile.ZipFile(zipped("a.zip", {"a.csv": "x"}), "a") as archive,
        pytest.warns(UserWarning, match="Dup"),
    ):
        archive.writestr("a.csv", "y")
    assert "holds 2 files called a.csv" in refusal("a.zip")
