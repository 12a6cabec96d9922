import gzip
import json
import multiprocessing
import os
import re
import shutil
import signal
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dstrain.data.cache import progress, shards
from dstrain.data.cache.sharing import sharing
from dstrain.errors import UserError
from tests.data.samples import Letters, corpora, numbered, read, spelt, write, zero

fork = multiprocessing.get_context("fork")
ROWS = [row | {"task": f"t{n // 700 % 3}", "id": f"{n:01000}"} for n, row in enumerate(numbered(3000))]
TOKENS = [f"^q{n}|a{n}$" for n in range(3000)]


@pytest.fixture(autouse=True)
def a_shard_for_each_block(monkeypatch):
    monkeypatch.setattr(shards, "SMALLEST_SHARD", 1)
    write("rows.jsonl", ROWS)


@dataclass(frozen=True)
class Noted(Letters):
    """Notes in a file which process tokenises which row, and then acts on the rows."""

    act: object = len

    def __call__(self, examples):
        with Path("notes").open("a") as notes:
            notes.write("".join(f"{os.getpid()} {example.prompt}\n" for example in examples))
        self.act([example.prompt for example in examples])
        return super().__call__(examples)


def notes():
    return [line.split() for line in Path("notes").read_text().splitlines()]


def entry_files():
    return {path.name: path.read_bytes() for path in Path("cache/tokens").glob("*/*")}


def in_one_piece(monkeypatch, name, **data):
    with monkeypatch.context() as patch:
        patch.setattr(shards, "SMALLEST_SHARD", 1 << 40)
        corpora(name, **data)
    files = entry_files()
    shutil.rmtree("cache")
    return files


def run(*jobs):
    processes = [fork.Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def as_table():
    return write("rows.csv", "prompt,response,task,id\n" + "".join(",".join(r.values()) + "\n" for r in ROWS))


def as_parquet():
    pq.write_table(pa.Table.from_pylist(ROWS), "rows.parquet", row_group_size=1100)
    return "rows.parquet"


def as_folder():
    for number in range(3):
        write(f"folder/{number}.jsonl", ROWS[1000 * number :][:1000])
    return "folder"


FORMS = {
    "lines": lambda: "rows.jsonl",
    "gzip": lambda: write("rows.jsonl.gz", gzip.compress(Path("rows.jsonl").read_bytes())),
    "array": lambda: write("rows.json", json.dumps(ROWS, indent=1)),
    "table": as_table,
    "parquet": as_parquet,
    "folder": as_folder,
}


@pytest.mark.parametrize("form", FORMS)
def test_shards_on_workers_give_the_entry_of_one_pass(form, monkeypatch):
    expected = in_one_piece(monkeypatch, name := FORMS[form](), max_length=11)
    train, _ = corpora(name, layout=Noted(), workers=2, max_length=11)
    assert entry_files() == expected
    assert spelt(train)[:1000] == TOKENS[:1000]
    assert len({pid for pid, _ in notes()}) == 2
    assert len(notes()) == len(ROWS)


def test_a_kill_loses_one_shard(monkeypatch, caplog):
    expected = in_one_piece(monkeypatch, "rows.jsonl")
    dying = Noted(act=lambda prompts: "q1500" in prompts and os.kill(os.getpid(), signal.SIGKILL))
    assert run(lambda: corpora("rows.jsonl", layout=dying, workers=1)) == [-signal.SIGKILL]
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    caplog.clear()
    with caplog.at_level("INFO", "dstrain"):
        corpora("rows.jsonl", layout=Noted(), workers=1)
    assert entry_files() == expected
    assert len(ROWS) < len(notes()) < 1.1 * len(ROWS)
    assert re.fullmatch(r"Tokenising rows.jsonl: going on from (4\d|50)%", caplog.messages[0])
    assert re.fullmatch(r"Tokenising rows.jsonl: 5\d%, \d:\d\d:\d\d left", caplog.messages[1])
    assert not list(Path("cache/parts").iterdir())


def test_a_damaged_shard_is_tokenised_again(monkeypatch):
    expected = in_one_piece(monkeypatch, "rows.jsonl")
    dying = Noted(act=lambda prompts: "q1500" in prompts and os._exit(1))
    run(lambda: corpora("rows.jsonl", layout=dying, workers=1))
    first, second, *_ = Path("cache/parts").glob("*/0-*")
    zero(first / "ids.bin", 0, 16)
    (second / "manifest.json").write_bytes(b"")
    zero(first.with_name("0.json"), 50, 4)
    corpora("rows.jsonl")
    assert entry_files() == expected


def test_ranks_share_the_shards(monkeypatch):
    expected = in_one_piece(monkeypatch, "rows.jsonl")
    all_at_work = fork.Barrier(3, timeout=60)

    def rank(number):
        waits = [all_at_work.wait]
        with sharing(number, 3):
            train, _ = corpora("rows.jsonl", layout=Noted(act=lambda _: waits and waits.pop()()), workers=1)
        assert spelt(train) == TOKENS

    assert run(*(lambda number=number: rank(number) for number in range(3))) == [0, 0, 0]
    assert entry_files() == expected
    assert set(Counter(prompt for _, prompt in notes()).values()) == {1}
    firsts = {pid: int(prompt[1:]) for pid, prompt in reversed(notes())}
    assert sorted(round(first / 1000) for first in firsts.values()) == [0, 1, 2]


def test_a_bad_row_in_a_late_shard_is_named_or_counted():
    write("rows.jsonl", [*ROWS[:2500], {"prompt": "alone"}, *ROWS[2500:], {"prompt": "also"}])
    with pytest.raises(UserError, match=r"rows\.jsonl, line 2501: .*skip_bad_rows"):
        corpora("rows.jsonl", workers=2)
    train, _ = corpora("rows.jsonl", workers=2, skip_bad_rows=True)
    assert train.summary == "3,000 examples; 2 skipped as malformed"


def test_the_first_translation_pair_sets_the_direction_of_all_shards():
    pairs = [
        {"de": f"d{n}", "en": f"e{n}"} if n < 200 else {"en": f"e{n}", "de": f"d{n}"} for n in range(600)
    ]
    write("rows.jsonl", [*ROWS[:200], *({"translation": pair, "id": "x" * 1000} for pair in pairs)])
    train, _ = corpora("rows.jsonl")
    assert spelt(train) == [f"^{example.prompt}|{example.response}$" for example in read("rows.jsonl")]
    assert spelt(train)[-1] == "^d599|e599$"
    assert len(train.portions[0].entry.manifest.warnings) == 1


def test_first_per_task_counts_over_all_files():
    train, _ = corpora(as_folder(), first_per_task=800)
    assert spelt(train) == TOKENS[:2200] + TOKENS[2800:2900]
