import errno
import fcntl
import multiprocessing
import os
import resource
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from dstrain.data.cache import build, key, store
from dstrain.errors import DstrainError, UserError
from tests.data.samples import Letters, corpora, numbered, spelt, write

fork = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Watched(Letters):
    """Notes in a file each process that tokenises, and then acts."""

    act: object = int

    def __call__(self, examples):
        with Path("builders").open("a") as builders:
            print(os.getpid(), file=builders)
        self.act()
        return super().__call__(examples)


def builders():
    return Path("builders").read_text().split()


def entries():
    return [path for path in Path("cache/tokens").iterdir() if path.is_dir()]


def in_process(layout, **data):
    def job():
        assert spelt(corpora("rows.jsonl", layout=layout, **data)[0])[-1] == "^q2|a2$"

    process = fork.Process(target=job)
    process.start()
    return process


def exit_codes(processes):
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


@pytest.fixture(autouse=True)
def rows(in_own_folder):
    write("rows.jsonl", numbered(3))


def test_the_same_content_is_tokenised_once():
    corpora("rows.jsonl", layout=Watched())
    copy = write("elsewhere/rows.jsonl", numbered(3))
    corpora({"path": copy, "weight": 2}, layout=Watched(), max_per_task=2, valid_fraction=0.5)
    assert len(builders()) == 1


def test_other_settings_or_another_layout_get_their_own_entry():
    corpora("rows.jsonl")
    corpora("rows.jsonl", layout=Letters("another"))
    corpora("rows.jsonl", max_length=6)
    corpora("rows.jsonl", template="Q: {prompt}")
    assert len(entries()) == 4


@pytest.mark.parametrize("large_bytes", [key.LARGE_FILE_BYTES, 0])
def test_an_edit_that_keeps_size_and_time_is_noticed(large_bytes, monkeypatch):
    monkeypatch.setattr(key, "LARGE_FILE_BYTES", large_bytes)
    monkeypatch.setattr(key, "SETTLED_SECONDS", 0)
    before = Path("rows.jsonl").stat()
    corpora("rows.jsonl")
    while Path("rows.jsonl").stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(write("rows.jsonl", numbered(3, "x")), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert spelt(corpora("rows.jsonl")[0])[0] == "^x0|a0$"


def test_a_file_that_changes_while_it_is_read_is_not_cached():
    with pytest.raises(UserError, match="changed while it was read"):
        corpora("rows.jsonl", layout=Watched(act=lambda: write("rows.jsonl", numbered(4))))
    assert not entries()


def test_jobs_wait_for_one_builder():
    assert exit_codes([in_process(Watched(act=lambda: time.sleep(0.2))) for _ in range(3)]) == [0, 0, 0]
    assert len(builders()) == 1


def test_jobs_that_share_no_lock_both_finish_with_one_entry(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    both_building = fork.Barrier(2, timeout=60)
    assert exit_codes([in_process(Watched(act=both_building.wait)) for _ in range(2)]) == [0, 0]
    assert (len(builders()), len(entries())) == (2, 1)


def test_a_job_that_is_overtaken_while_it_joins_tokenises_nothing_again(monkeypatch):
    open_entry = build.open_entry

    def overtaken(shard, **options):
        monkeypatch.setattr(build, "open_entry", open_entry)
        assert exit_codes([in_process(Watched())]) == [0]
        shard.parent.mkdir()  # as while the other job is still deleting the shards
        return open_entry(shard, **options)

    monkeypatch.setattr(fcntl, "lockf", lambda *_: None)  # locks that other nodes do not see
    monkeypatch.setattr(build, "open_entry", overtaken)
    assert spelt(corpora("rows.jsonl", layout=Watched())[0])[-1] == "^q2|a2$"
    assert (len(builders()), len(entries()), list(Path("cache/parts").iterdir())) == (1, 1, [])


def test_a_killed_builder_leaves_nothing_in_the_way():
    building = fork.Event()
    victim = in_process(Watched(act=lambda: (building.set(), time.sleep(60))), workers=2)
    assert building.wait(60)
    workers = psutil.Process(victim.pid).children()
    victim.kill()
    assert len(corpora("rows.jsonl")[0]) == 3
    assert (len(entries()), list(Path("cache/parts").iterdir())) == (1, [])
    victim.join()  # returns once the workers, which share its pipe, have gone too
    assert len(workers) == 2


def test_failures_in_a_worker_become_one_message():
    with pytest.raises(UserError, match="line 1: the example has 7 tokens"):
        corpora("rows.jsonl", max_length=6, overlong="fail", workers=2)
    with pytest.raises(DstrainError, match="A tokenising process died"):
        corpora("rows.jsonl", layout=Watched(act=lambda: os._exit(1)), workers=2)


def test_the_cache_can_be_placed():
    corpora("rows.jsonl", cache_dir="scratch")
    assert Path("scratch/tokens").is_dir()
    assert not Path("cache").exists()
    with pytest.raises(UserError, match=r"cannot be written.*data\.cache_dir"):
        corpora("rows.jsonl", cache_dir="rows.jsonl/below")


def test_the_parts_of_a_file_that_was_given_up_are_cleared_in_time(monkeypatch):
    with pytest.raises(UserError, match="line 4"):
        corpora(write("bad.jsonl", [*numbered(3), {"prompt": "alone"}]))
    corpora("rows.jsonl")
    assert len(list(Path("cache/parts").iterdir())) == 1
    monkeypatch.setattr(store, "ABANDONED_SECONDS", -1)
    corpora("rows.jsonl", max_length=99)
    assert not list(Path("cache/parts").iterdir())


def test_more_sources_than_a_process_may_open_files():
    names = [write(f"tasks/{number}.jsonl", numbered(2, f"t{number}-")) for number in range(300)]

    def job():
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 200,) * 2)
        train, _ = corpora(names)
        assert spelt(train) == [f"^t{number}-{n}|a{n}$" for number in range(300) for n in range(2)]
        assert train.example(599).prompt == "t299-1"

    (process := fork.Process(target=job)).start()
    assert exit_codes([process]) == [0]
