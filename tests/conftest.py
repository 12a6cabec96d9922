import gc
import logging
import os
from contextlib import nullcontext
from functools import cache

import pytest
import torch
from hypothesis import settings

from dstrain.config.loading import load_config
from tests import tiny, tiny_lms
from tests.experts.samples import save_embedder
from tests.forking import forked_ranks
from tests.quick import without_ranks

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that start ranks")


def pytest_configure(config):
    """Most tests start more ranks than a machine has GPUs, so they see none. `-m gpu` runs the others."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        del os.environ[name]  # or a test's signal would requeue the job that runs the tests


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device, and `pytest -m gpu`"))


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Tests leave the user's token cache alone, and their ranks listen on loopback only."""
    os.environ["DSTRAIN_CACHE"] = str(tmp_path_factory.mktemp("token-cache"))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # the models are too small to share between cores


@pytest.fixture(scope="session", autouse=True)
def _launches(pytestconfig):
    launches = nullcontext if torch.cuda.is_available() else forked_ranks  # CUDA does not survive a fork
    with without_ranks() if pytestconfig.option.quick else launches():
        yield


@pytest.fixture(scope="module", autouse=True)
def _short_garbage_collections():
    """DeepSpeed collects garbage for each engine, which takes half a second if it walks all the imports."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def masked_model(tmp_path_factory):
    """The folder of a tiny masked LM of a given type."""

    @cache
    def folder(model_type="xlm-roberta"):
        return tiny.save_masked_model(tmp_path_factory.mktemp(model_type), model_type)

    return folder


@pytest.fixture(scope="session")
def lm(tmp_path_factory):
    """The folder of a tiny causal or seq2seq model of a given kind."""
    return cache(lambda kind="llama": tiny_lms.save_lm(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """The folder of a tiny sentence-transformers model."""
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """A folder with 23 rows in train.jsonl and 5 in valid.jsonl."""
    folder = tmp_path_factory.mktemp("pairs")
    tiny.write_rows(folder / "train.jsonl", tiny.make_rows(23))
    tiny.write_rows(folder / "valid.jsonl", tiny.make_rows(5, seed=1))
    return folder


@pytest.fixture(scope="session")
def make_config(masked_model, pairs):
    """A config for a few steps of a tiny diffusion model, with `section.key=value` overrides."""

    def make(output, *overrides):
        values = {
            "output": str(output),
            "model": {"name": str(masked_model()), "dropout": 0.0},
            "data": {"train": str(pairs / "train.jsonl")},
            "train": {"steps": 4, "batch_size": 7, "lr": 1e-2, "precision": "fp32"},
        }
        return load_config(values, overrides)

    return make


@pytest.fixture
def messages():
    """A function that gives all that dstrain has told the user since it was last called."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    layers = ("api", "preflight", "inference", "training", "runs", "methods", "models", "scheduler")
    loggers = [logging.getLogger(f"dstrain.{layer}") for layer in layers]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    yield lambda: "\n".join([lines.pop(0) for _ in list(lines)])
    for logger in loggers:
        logger.removeHandler(handler)
