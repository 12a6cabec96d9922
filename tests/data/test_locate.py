import json
import os
from pathlib import Path

import pyarrow as pa
import pytest

from dstrain.data.example import Exemplar
from dstrain.data.parts import dropped_files
from dstrain.data.reading import read_examples
from dstrain.errors import UserError
from tests.data.formats.packing import workbook, zipped
from tests.data.samples import corpora, numbered, pairs, read, refusal, write


def prompts(source, purpose="train", **options):
    return [example.prompt for example in read_examples(source, options=options, purpose=purpose)]


def test_globs_and_folders_are_read_in_name_order_without_their_papers():
    write("set/b.csv", "prompt,response\nb0,x\n")
    write("set/a.jsonl", numbered(1, "a"))
    write("set/more/c.JSONL", numbered(1, "c"))
    for paper in ("README.md", "LICENSE.txt", ".hidden.jsonl", "__MACOSX/a.jsonl"):
        write(f"set/{paper}", "Not data.")
    assert prompts("set") == ["a0", "b0", "c0"]
    assert prompts("set/*") == ["a0", "b0"]
    assert prompts("set", subset="more") == ["c0"]


def test_a_folder_is_read_with_its_zstd_files_workbooks_and_archives(caplog):
    write("set/a.jsonl", numbered(1, "a"))
    write("set/b.jsonl.zst", pa.compress(json.dumps(numbered(1, "b")[0]).encode(), "zstd", asbytes=True))
    workbook("set/c.xlsx", Data=[["prompt", "response"], ["c0", "x"]])
    zipped("set/d.zip", {"d.jsonl": numbered(1, "d")})
    for other in ("~$c.xlsx", "README.md", "LICENSE", "load.py", "_SUCCESS", ".git/HEAD"):
        write(f"set/{other}", "Not data.")
    assert prompts("set") == ["a0", "b0", "c0", "d0"]
    assert not caplog.text
    names = corpora("set")[0].portions[0].entry.manifest.parts
    assert [bool(dropped_files([name])) for name in names] == [False, True, True, True]
    assert dropped_files(names)[0].endswith("were left out, such as b.jsonl.zst")


def test_any_other_file_that_may_hold_data_is_named(caplog):
    others = ["_old/b.jsonl", "_part.jsonl", "c.jsonl.lz4", "citation-intent.csv", "corpus.de", "rows.pkl"]
    for name in ["a.jsonl", *others, "../elsewhere/d.jsonl"]:
        write(f"set/{name}", numbered(1))
    Path("set/shortcut").symlink_to("../elsewhere")
    assert prompts("set") == prompts("set/*.jsonl") == ["q0"]
    assert f"set: not read: {', '.join(others)}, shortcut. If one holds data" in caplog.text
    assert "set/*.jsonl: not read: _part.jsonl." in caplog.text


def test_an_archive_beside_what_was_unpacked_from_it_is_warned_about(caplog):
    write("set/rows.jsonl", numbered(1))
    zipped("set/rows.zip", {"rows.jsonl": numbered(1)})
    assert prompts("set") == ["q0", "q0"]
    assert "both set/rows.jsonl and set/rows.zip/rows.jsonl are read" in caplog.text


def test_a_name_with_brackets_is_not_a_glob():
    assert prompts(write("rows [1].jsonl", numbered(1))) == ["q0"]


def test_a_folder_gives_the_split_for_the_purpose():
    for name in ("train-00001-of-00002", "train-00000-of-00002", "dev", "test/part"):
        write(f"set/{name}.jsonl", numbered(1, name[:11] + " "))
    assert prompts("set") == ["train-00000 0", "train-00001 0"]
    assert prompts("set", "valid") == prompts("set", split="validation") == ["dev 0"]
    assert prompts("set", "test") == ["test/part 0"]


def test_training_never_takes_a_test_split_unasked():
    write("set/test.jsonl", numbered(1))
    with pytest.raises(UserError, match=r"no split 'train'; it has test.*split: test"):
        prompts("set")
    assert prompts("set", split="test") == ["q0"]


def test_what_is_not_there():
    write("set/notes.md", "")
    write("train.jsonl", numbered(1))
    os.mkfifo("pipe")
    assert refusal("trian.jsonl") == "The data file trian.jsonl does not exist. Did you mean 'train.jsonl'?"
    assert "does not exist" in refusal("set/train")
    assert "No data file matches" in refusal("*.csv")
    assert "has no data file" in refusal("set")
    assert "has no subset 'x'" in refusal("set", subset="x")
    assert "has no splits" in refusal("train.jsonl", split="test")
    assert "not a regular file" in refusal("pipe")
    assert "Did you mean 'encoding'?" in refusal("train.jsonl", encodng="gbk")
    assert "training only" in refusal("train.jsonl", max_per_task=1)


@pytest.fixture
def superni():
    for name in ("task1_add", "task2_unit_test", "task3_count"):
        task = {
            "Categories": ["Sums"],
            "Definition": ["Add up."],
            "Positive Examples": [{"input": "1 1", "output": "2", "explanation": "Right."}],
            "Negative Examples": [{"input": "1 1", "output": "3"}],
            "Instances": [
                {"id": f"{name}-{n}", "input": f"{n} 2", "output": [str(n + 2), "x"]} for n in (0, 1)
            ],
        }
        write(f"ni/tasks/{name}.json", json.dumps(task, indent=4))
    write("ni/splits/default/train_tasks.txt", "task2_unit_test\r\ntask1_add\r\n\r\n")
    write("ni/splits/default/test_tasks.txt", "task3_count")
    return "ni"


def test_superni_follows_its_split_lists(superni):
    def tasks(source, **options):
        return [example.task for example in read(source, first_per_task=1, **options)]

    assert tasks(superni, split="train") == ["task2_unit_test", "task1_add"]
    assert tasks(superni) == tasks("ni/splits/default/test_tasks.txt") == ["task3_count"]
    assert len(tasks("ni/tasks")) == 3
    Path("ni/tasks/task1_add.json").unlink()
    assert "the first being task1_add" in refusal(superni, split="train")


def test_a_superni_example_carries_its_task(superni):
    example = read(superni)[1]
    assert (
        example.prompt == "Definition: Add up.\n\nNow complete the following example -\nInput: 1 2.\nOutput:"
    )
    assert (example.instance, example.response, example.references) == ("1 2", "3", ("3", "x"))
    assert example.card.categories == ("Sums",)
    assert example.card.positives == (Exemplar("1 1", "2", "Right."),)
    assert example.card.negatives == (Exemplar("1 1", "3"),)
    assert example.origin == "ni/tasks/task3_count.json, instance 2"


def test_superni_rows_that_generate_writes_back_read_the_same(superni):
    written = write("out.jsonl", [{**example.row, "prediction": "2"} for example in read(superni)])
    assert pairs(written) == pairs(superni)
    assert read(written)[0].task == "task3_count"


def test_a_name_that_only_begins_like_a_paper_is_named(caplog):
    for name in ("a.jsonl", "state.json", "citation-intent.txt", "LICENSE.txt", "requirements.txt"):
        write(f"set/{name}", numbered(1))
    assert prompts("set") == ["q0"]
    assert "set: not read: citation-intent.txt, state.json. If" in caplog.text


def test_a_glob_refuses_a_broken_link():
    write("set/a.jsonl", numbered(1))
    Path("set/b.jsonl").symlink_to("gone.jsonl")
    assert "set/b.jsonl does not exist" in refusal("set/*.jsonl")
