"""Adding to a library, and taking from it."""

import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch

import dstrain
from dstrain.errors import UserError
from dstrain.experts.library import FORMAT_VERSION, Expert, ExpertExists, library_at, open_library
from tests import tiny
from tests.experts.samples import ANIMALS, COLOURS, NUMBERS, contents, save_embedder
from tests.tiny_lms import load_stock


@pytest.fixture
def prompts(tmp_path):
    return tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Zebra und Tiger"}, {"prompt": "Kamel"}])


def peft_adapter(base, folder):
    torch.manual_seed(0)
    model = peft.get_peft_model(load_stock(str(base)), peft.LoraConfig(r=2, init_lora_weights=False))
    model.save_pretrained(folder)
    return folder


def test_a_peft_adapter_joins_and_every_other_file_stays_as_it_was(copy, lm, prompts, tmp_path):
    before, adapter = contents(copy.path), peft_adapter(lm("t5"), tmp_path / "adapter")
    dstrain.add_expert(copy.path, adapter, prompts, name="zoo")
    assert before.items() < contents(copy.path).items()
    assert dstrain.route(copy.path, prompts) == {"expert": "zoo", "votes": {"zoo": 2}}
    row = tiny.write_rows(tmp_path / "row.jsonl", [{"prompt": "Kamel", "response": "camel"}])
    routed, own, base = (
        dstrain.evaluate(model, row, ["loss"])["loss"] for model in (copy.path, adapter, lm("t5"))
    )
    assert routed == pytest.approx(own, rel=1e-5)
    assert routed != pytest.approx(base, rel=1e-3)
    with pytest.raises(ExpertExists, match="already has an expert 'zoo'"):
        dstrain.add_expert(copy.path, adapter, prompts, name="zoo")
    copy.remove("zoo")
    after = contents(copy.path)
    assert before.items() < after.items()
    assert [path.parent.name for path in after.keys() - before.keys()] == ["evaluations"]  # the kept scores


def test_an_expert_of_another_base_or_embedder_is_refused(copy, lm, library, prompts, tmp_path):
    before = contents(copy.path)
    with pytest.raises(UserError, match="another base model"):
        dstrain.add_expert(copy.path, peft_adapter(lm("flan"), tmp_path / "adapter"), prompts, name="zoo")
    other = str(save_embedder(tmp_path, seed=1))
    with pytest.raises(UserError, match="gives other vectors"):
        dstrain.add_expert(copy.path, library("lora").folder(ANIMALS), prompts, name="zoo", embedder=other)
    assert contents(copy.path) == before


def test_one_wrong_name_removes_nothing(copy):
    with pytest.raises(UserError, match="Did you mean 'numbers'"):
        copy.remove(ANIMALS, "number")
    copy.remove(COLOURS)
    assert [expert.name for expert in copy.experts()] == [ANIMALS, NUMBERS]


def test_of_writers_at_once_one_gets_each_name(library, tmp_path):
    together, manifest = threading.Barrier(4), library().manifest

    def write(number):
        shared = library_at(tmp_path / "new")
        together.wait()
        shared.create(manifest)
        expert = Expert(name="ab"[number % 2], kind="lora", keys=1, examples=number)
        try:
            with shared.admitting(expert, np.full((1, 2), number, np.float32)) as folder:
                folder.mkdir()
                together.wait()
        except ExpertExists:
            return None
        return number

    with ThreadPoolExecutor(4) as pool:
        winners = [number for number in pool.map(write, range(4)) if number is not None]
    shared = open_library(tmp_path / "new")
    assert sorted(expert.examples for expert in shared.experts()) == winners
    assert [shared.keys(expert.name)[0, 0] for expert in shared.experts()] == sorted(
        winners, key=lambda n: n % 2
    )
    assert len(list(shared.path.glob("experts/*"))) == len(winners) == 2


KILLED_WRITER = """
import os, pathlib, sys, numpy
from dstrain.experts.library import Expert, open_library
from dstrain.storage import atomic
library, merged, name = open_library(sys.argv[1]), pathlib.Path(sys.argv[2]), sys.argv[3]
expert, keys = Expert(name=name, kind="lora", keys=1), numpy.ones((1, 2))
with atomic.writing(merged) as merge, library.admitting(expert, keys, replace=True) as folder:
    merge.mkdir()
    folder.mkdir()
    os.replace = lambda old, new: os.kill(os.getpid(), 9) if os.path.isdir(old) else os.rename(old, new)
"""


def test_what_a_killed_add_or_merge_left_is_cleared_and_the_old_expert_put_back(copy, prompts, tmp_path):
    before, merged = contents(copy.folder(ANIMALS)), tmp_path / "merged"
    killed = subprocess.run([sys.executable, "-c", KILLED_WRITER, copy.path, merged, ANIMALS])
    assert killed.returncode == -signal.SIGKILL
    assert len(list(tmp_path.rglob(".*.p*"))) == 3
    dstrain.add_expert(copy.path, copy.folder(NUMBERS), prompts, name="zoo")
    dstrain.merge([NUMBERS, "zoo"], merged, library=copy.path)
    assert list(tmp_path.rglob(".*.p*")) == []
    assert contents(copy.folder(ANIMALS)) == before


def test_a_newer_or_damaged_library_is_named(copy):
    marker = copy.path / "library.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="newer dstrain"):
        open_library(copy.path)
    (copy.folder(ANIMALS) / "keys.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"keys\.safetensors is damaged"):
        copy.keys(ANIMALS)
