"""A library of each format version opens, and its experts are made again only for a cause."""

import json
import shutil
from pathlib import Path

import pytest

from dstrain.errors import UserError
from dstrain.experts.library import open_library
from tests.experts.samples import ANIMALS, NUMBERS, contents, fill_here, library_config
from tests.release import record

RELEASE = Path(__file__).with_name("44e9c4d")
LIBRARIES = {1: RELEASE / "library", 2: RELEASE.with_name("library-version-2")}


def copied(version, tmp_path):
    folder = shutil.copytree(LIBRARIES[version], tmp_path / "library")
    for file in [*folder.rglob("adapter_config.json"), folder / "library.json"]:
        file.write_text(file.read_text().replace(str(record.ROOT), str(RELEASE)))
    return open_library(folder)


def config_of(library):
    inputs = (RELEASE / place for place in ("models/t5", "expert-rows.jsonl", "models/embedder"))
    return library_config(library.path, *inputs, f"experts.only={ANIMALS}")


@pytest.mark.parametrize("version", LIBRARIES)
def test_an_expert_is_kept_under_its_own_config_and_refused_under_another(version, tmp_path):
    library = copied(version, tmp_path)
    before = contents(library.path)
    assert library.expert(ANIMALS).format_version == version
    assert fill_here(config_of(library), accept_changes=True).skipped == [ANIMALS]
    with pytest.raises(UserError, match=r"train\.lr: 0\.03 -> 0\.1"):
        fill_here(config_of(library), "train.lr=0.1")
    assert contents(library.path) == before


def test_one_expert_of_the_release_is_made_again_beside_the_others(tmp_path):
    library = copied(1, tmp_path)
    other = contents(library.folder(NUMBERS))
    assert fill_here(config_of(library), "train.steps=1", accept_changes=True).trained == [ANIMALS]
    assert [expert.format_version for expert in library.experts()] == [2, 1]
    assert contents(library.folder(NUMBERS)) == other


def test_a_library_of_format_version_2_answers_as_it_did(tmp_path):
    folder = copied(2, tmp_path).path
    answers, expected = record.answers(folder, RELEASE), json.loads((folder / "answers.json").read_text())
    assert answers == {"texts": expected["texts"], "loss": pytest.approx(expected["loss"], rel=1e-5)}
