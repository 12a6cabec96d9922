"""The Python reference is current and complete, and the examples in the docstrings run as they are shown."""

import copy
import doctest
import importlib
import inspect
import json
import os
import pkgutil
import re
import runpy
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import yaml

import dstrain
import dstrain.api
from dstrain.config.loading import load_config
from dstrain.experts.library import open_library
from dstrain.inference.experts import Experts
from dstrain.inference.model import Model
from dstrain.methods.base import Method
from tests import tiny
from tests.experts.samples import TASKS as SAMPLE_TASKS
from tests.experts.samples import fill_here, rows_of
from tests.launching import only_rank, train_here

ROOT = Path(__file__).parents[2]
WRITER = runpy.run_path(str(ROOT / "docs/write_reference.py"))
PAGE = WRITER["PAGE"].read_text()
MASKED, CAUSAL = "FacebookAI/xlm-roberta-base", "HuggingFaceTB/SmolLM2-135M"
PHRASES = ["Hund und Katze", "rot oder blau", "eins zwei drei", "vier gelb Maus"]
"""All have one length, so that the tiny model learns them by heart with any seed."""
MY_CONFIG = {
    "output": "runs/de-en",
    "model": {"name": MASKED, "dropout": 0.0},
    "data": {"train": "train.jsonl", "max_length": 32},
    "train": {"steps": 100, "batch_size": 16, "lr": 1e-2},
}
LIBRARY_CONFIG = {
    "output": "runs/library",
    "model": {"name": CAUSAL, "adapter": {"kind": "lora"}},
    "method": {"name": "sft", "decoding": {"max_new_tokens": 4}},
    "data": {"train": "tasks.jsonl"},
    "train": {"steps": 2, "batch_size": 4},
    "experts": {"embedder": "embedder"},
}

FUNCTIONS = [
    function
    for found in pkgutil.iter_modules(dstrain.api.__path__, "dstrain.api.")
    for name, function in inspect.getmembers(importlib.import_module(found.name), inspect.isfunction)
    if function.__module__ == found.name and not name.startswith("_")
]
HOOKS = [hook for name, hook in vars(Method).items() if inspect.isfunction(hook) and not name.startswith("_")]


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def find_examples():
    """The doctest of every docstring in the package that has one, by its name without `dstrain.`."""
    for path in sorted((ROOT / "dstrain").rglob("*.py")):
        if ">>> " in path.read_text():
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            found = doctest.DocTestFinder().find(importlib.import_module(name))
            yield from ((test.name.removeprefix("dstrain."), test) for test in found if test.examples)


def examples_with(*words):
    return {name for name, test in EXAMPLES.items() if any(word in test.docstring for word in words)}


EXAMPLES = dict(find_examples())
METHODS = examples_with("(Sft):", "(Diffusion):")
ON_RANKS = examples_with("= dstrain.train", "dstrain.bench(", "doctor(", "ranks.sum(", ">>> ranks.") - METHODS
ON_RUNS = examples_with("runs/de-en", "runs/library") - ON_RANKS
OTHERS = EXAMPLES.keys() - METHODS - ON_RANKS - ON_RUNS


class Runner(doctest.DocTestRunner):
    def report_unexpected_exception(self, out, test, example, exc_info):
        if isinstance(exc_info[1], pytest.skip.Exception):  # `--quick` skips a test when it starts ranks
            raise exc_info[1]
        super().report_unexpected_exception(out, test, example, exc_info)


def run_example(name, **names):
    """Run a docstring's example, and return the names that it ends with.

    An example that the reference shows must make its own imports. Any other also sees its module's names.
    """
    test, report = copy.copy(EXAMPLES[name]), []
    is_shown = all(example.source.partition("\n")[0] in PAGE for example in test.examples)
    test.globs = ({} if is_shown else test.globs) | {"__name__": "my_methods", "dstrain": dstrain, **names}
    result = Runner(verbose=False).run(test, out=report.append, clear_globs=False)
    assert not result.failed, "".join(report)
    return test.globs


@pytest.fixture(scope="module")
def files(tmp_path_factory, masked_model, lm):
    """A folder with the configs and data that the examples name, and tiny models under the Hub's names."""
    folder = tmp_path_factory.mktemp("reference")
    shutil.copytree(masked_model(), folder / MASKED)
    shutil.copytree(lm(), folder / CAUSAL)
    rows = [{"prompt": text, "response": " ".join(map(tiny.WORDS.get, text.split()))} for text in PHRASES]
    tiny.write_rows(folder / "train.jsonl", rows * 4)
    tiny.write_rows(folder / "test.jsonl", rows)
    tasks = dict(zip(("numbers", "colours", "animals"), SAMPLE_TASKS, strict=True))
    tiny.write_rows(folder / "tasks.jsonl", [row | {"task": n} for n in tasks for row in rows_of(tasks[n])])
    tiny.write_rows(folder / "animals.jsonl", rows_of(tasks["animals"]))
    (folder / "my.yaml").write_text(yaml.safe_dump(MY_CONFIG))
    (folder / "library.yaml").write_text(yaml.safe_dump(LIBRARY_CONFIG))
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory, files, embedder):
    """A copy of `files`, with the finished run and library that the examples name."""
    folder = shutil.copytree(files, tmp_path_factory.mktemp("reference") / "trained")
    shutil.copytree(embedder, folder / "embedder")
    with chdir(folder):
        train_here("my.yaml")
        fill_here(load_config("library.yaml").anchored())
        shutil.copytree(open_library("runs/library").folder("numbers"), "my-lora-adapter")
    return folder


def test_the_page_is_current():
    assert WRITER["page"]() == PAGE, "run python docs/write_reference.py"


def test_the_page_has_every_public_function():
    titles = re.findall(r"(?m)^#+ (.*)", PAGE)
    names = {title.strip("`").rpartition(".")[2] for title in titles}
    assert names >= {*dstrain.__all__, *(function.__name__ for function in FUNCTIONS)}
    assert len(set(map(WRITER["anchor"], titles))) == len(titles), "two headings share a link"


@pytest.mark.parametrize(
    "function", [*FUNCTIONS, Model.generate, Experts.generate], ids=lambda function: function.__qualname__
)
def test_a_function_documents_its_arguments_and_result_and_has_an_example(function):
    sections = WRITER["sections"](inspect.getdoc(function))
    assert [name.lstrip("*") for name in WRITER["arguments_in"](sections["Args"])] == parameters(function)
    assert sections["Returns"]
    assert f"{function.__name__}(" in sections["Example"]


def test_each_hook_of_a_method_names_its_arguments():
    for hook in HOOKS:
        for name in parameters(hook):
            assert f"`{name}`" in hook.__doc__ or f"  {name}: " in hook.__doc__, (hook.__name__, name)


@pytest.mark.parametrize("name", sorted(OTHERS))
def test_an_example_that_needs_no_training(name, files):
    with chdir(files):
        run_example(name)


@pytest.mark.parametrize("name", sorted(ON_RUNS))
def test_an_example_on_a_trained_run(name, runs, tmp_path):
    with chdir(shutil.copytree(runs, tmp_path / "work")):
        run_example(name)


@pytest.mark.parametrize("name", sorted(ON_RANKS))
def test_an_example_that_starts_ranks(name, files, embedder, tmp_path):
    with chdir(shutil.copytree(files, tmp_path / "work")), mock.patch.dict(os.environ):
        shutil.copytree(embedder, "embedder")
        if name.startswith("distributed."):
            only_rank().connect()
        run_example(name, ranks=only_rank())


@pytest.mark.parametrize("name", sorted(METHODS))
def test_an_example_of_a_method_trains(name, files, tmp_path, monkeypatch):
    module = ModuleType("my_methods")
    vars(module).update(run_example(name))
    monkeypatch.setitem(sys.modules, "my_methods", module)
    [method] = [one for one in vars(module).values() if getattr(one, "__module__", "") == "my_methods"]
    model = MASKED if "masked" in method.families else CAUSAL
    with chdir(shutil.copytree(files, tmp_path / "work")):
        named = f"method.name=my_methods:{method.__name__}"
        outcome = train_here("my.yaml", named, f"model.name={model}", "train.steps=2")
        last = json.loads(Path(outcome.output, "metrics.jsonl").read_text().splitlines()[-1])
        assert outcome.finished and last["loss"] > 0
        assert method.__name__ != "Sharpness" or abs(last["sharpness"]) > 0
