"""The next writer clears what a killed one left, and never what a live one is writing."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest

from dstrain.storage import atomic, liveness

WRITER = """
import os, signal, sys
from pathlib import Path
from dstrain.storage import atomic

def pause(*_):
    print(flush=True)
    signal.pause()

path, moment = Path(sys.argv[1]), sys.argv[2]
with atomic.writing(path) as partial:
    partial.mkdir()
    (partial / "weights").write_text("unfinished")
    if moment == "writing":
        pause()
    elif moment == "between the renames":
        Path.replace = pause
    else:
        atomic.remove = pause
"""


@contextmanager
def writer_killed_after_the_block(path, moment="writing"):
    with subprocess.Popen([sys.executable, "-c", WRITER, path, moment], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL


def write_folder(path, text):
    with atomic.writing(path) as partial:
        partial.mkdir()
        (partial / "weights").write_text(text)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def age(path, seconds):
    for entry in [path, *path.rglob("*")]:
        os.utime(entry, (time.time() - seconds,) * 2)


@pytest.mark.parametrize("name", ["out", "lr[1e-3]*?", "a.b\nc", "語" * 84])
def test_a_killed_writers_folder_goes_and_a_live_ones_stays(tmp_path, name):
    with writer_killed_after_the_block(tmp_path / name):
        [partial] = tmp_path.iterdir()
        age(partial, 10**6)  # as if suspended
        atomic.write_text(tmp_path / name, "first")
        assert (partial / "weights").read_text() == "unfinished"
    atomic.write_text(tmp_path / name, "second")
    assert names(tmp_path) == [name]


def test_a_writer_of_another_name_clears_it_too(tmp_path):
    with writer_killed_after_the_block(tmp_path / "first"):
        pass
    assert atomic.create_json(tmp_path / "second", 1)
    assert names(tmp_path) == ["second"]


@pytest.mark.parametrize(("moment", "survivor"), [("between the renames", "old"), ("deleting", "unfinished")])
def test_a_kill_while_a_folder_is_replaced_leaves_one_of_the_two(tmp_path, moment, survivor):
    write_folder(tmp_path / "model", "old")
    with writer_killed_after_the_block(tmp_path / "model", moment):
        pass
    with pytest.raises(ZeroDivisionError), atomic.writing(tmp_path / "model"):
        raise ZeroDivisionError
    assert names(tmp_path) == ["model"]
    assert (tmp_path / "model/weights").read_text() == survivor


def test_a_process_id_that_is_used_again_protects_nothing(tmp_path):
    table, pid, started = liveness.own_tag().split("-")
    (tmp_path / f".out.{table}-{pid}-{int(started) + 60}-0123abcd.partial").touch()
    atomic.write_text(tmp_path / "out", "")
    assert names(tmp_path) == ["out"]


def test_on_another_node_a_writer_lives_as_long_as_its_heartbeat(tmp_path, monkeypatch):
    beaten, utime = threading.Event(), os.utime
    monkeypatch.setattr(liveness, "HEARTBEAT_SECONDS", 0.01)
    with atomic.drafting(tmp_path / "out") as partial:
        partial.touch()
        age(partial, 1000)
        monkeypatch.setattr(liveness, "_process_table", lambda: "00000000")
        monkeypatch.setattr(os, "utime", lambda *arguments: (utime(*arguments), beaten.set()))
        assert beaten.wait(60)
        atomic.remove_abandoned(tmp_path)
        assert partial.exists()
    partial.touch()
    age(partial, liveness.SILENCE_SECONDS + 5)
    atomic.remove_abandoned(tmp_path)
    assert names(tmp_path) == []


def test_what_a_release_left_goes_once_nothing_in_it_changes(tmp_path):
    old, growing, other = (
        tmp_path / f".{name}.partial" for name in ("[a].0123abcd", "[a].4567abcd", "a.0123abcd")
    )
    for folder in (old, growing, other):
        folder.mkdir()
        (folder / "weights").touch()
        age(folder, 3600)
    (growing / "weights").touch()
    atomic.write_text(tmp_path / "[a]", "")
    assert names(tmp_path) == sorted(["[a]", growing.name, other.name])
    atomic.remove_abandoned(tmp_path)  # as for a folder that is dstrain's own
    assert names(tmp_path) == sorted(["[a]", growing.name])
