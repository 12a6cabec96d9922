"""A command that is killed while it writes leaves nothing behind, once it has been run again."""

import os
import signal
from pathlib import Path
from unittest import mock

import pytest

import dstrain
from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from dstrain.errors import RankLost
from dstrain.storage import atomic
from tests import tiny
from tests.experts.samples import ANIMALS, NUMBERS, fill_here, library_config, rows_of

COMMANDS = {
    "export": lambda: dstrain.export(dstrain.load("library").library.run(ANIMALS).path, "out/export"),
    "merge": lambda: dstrain.merge([ANIMALS, NUMBERS], "out/merge", library="library"),
    "add": lambda: dstrain.add_expert("library", "adapter", "rows.jsonl", name="added"),
    "generate": lambda: dstrain.generate("adapter", "rows.jsonl", "out/answers.jsonl"),
}


@pytest.fixture(scope="module")
def folder(lm, embedder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    rows = tiny.write_rows(folder / "rows.jsonl", rows_of(ANIMALS, NUMBERS))
    fill_here(library_config(folder / "library", lm("t5"), rows, embedder, "checkpoint.keep_every=3"))
    dstrain.export(dstrain.load(folder / "library").library.run(ANIMALS).path, folder / "adapter")
    return folder


def killed_while_writing(ranks, name):
    def sync(path):
        if not path.is_relative_to(os.environ["DSTRAIN_CACHE"]):
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(atomic, "sync", sync):
        COMMANDS[name]()


@pytest.mark.parametrize("name", COMMANDS)
def test_the_next_one_clears_what_was_left(folder, monkeypatch, name):
    monkeypatch.chdir(folder)
    with pytest.raises(RankLost):
        run_job(Job(f"{__name__}:killed_while_writing", {"name": name}), 1)
    assert list(Path().rglob("*.partial"))
    COMMANDS[name]()
    assert not list(Path().rglob("*.partial"))
