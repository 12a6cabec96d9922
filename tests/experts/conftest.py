import shutil
from functools import cache

import pytest

from dstrain.experts.library import open_library
from tests import tiny
from tests.experts.samples import TASKS, fill_here, library_config, rows_of

KINDS = {"bottleneck": (), "lora": ("model.adapter={kind: lora, rank: 2}",), "full": ("model.adapter=null",)}


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("tasks") / "rows.jsonl", rows_of(*TASKS))


@pytest.fixture(scope="session")
def configure(lm, rows, embedder, tmp_path_factory):
    def make(kind="bottleneck", family="t5", *overrides):
        output = tmp_path_factory.mktemp("library")
        return library_config(output, lm(family), rows, embedder, *KINDS[kind], *overrides)

    return make


@pytest.fixture(scope="session")
def library(configure):
    """A filled one, which tests must leave as it is."""
    return cache(
        lambda kind="bottleneck", family="t5": open_library(fill_here(configure(kind, family)).library)
    )


@pytest.fixture
def copy(library, tmp_path):
    """A filled one, to change."""
    return open_library(shutil.copytree(library().path, tmp_path / "library"))
