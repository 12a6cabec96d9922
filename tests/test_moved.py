"""Old import paths lead to today's objects, and the project itself uses none of them."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from dstrain.methods.base import MethodContext
from dstrain.moved import MOVED

ROOT = Path(__file__).parents[1]
MODULES = {old: new.split() for old, new in MOVED.items() if ":" not in old}
NAMES = {old: new for old, new in MOVED.items() if ":" in old and "." not in old.partition(":")[2]}
MEMBERS = {old: new for old, new in MOVED.items() if old not in MODULES | NAMES}


@pytest.mark.parametrize("old", MODULES)
def test_an_old_module_has_the_objects_of_its_new_ones(old):
    module = importlib.import_module(f"dstrain.{old}")
    for home in (importlib.import_module(f"dstrain.{new}") for new in MODULES[old]):
        own = [name for name, value in vars(home).items() if inspect.getmodule(value) is home]
        assert (public := [name for name in own if name[0] != "_"])
        assert [name for name in public if getattr(module, name) is not getattr(home, name)] == []


@pytest.mark.parametrize("old", NAMES)
def test_an_old_name_is_the_renamed_object(old):
    value = pkgutil.resolve_name(f"dstrain.{old}")
    assert value.__name__ == NAMES[old]
    assert value is getattr(sys.modules[value.__module__], NAMES[old])


@pytest.mark.parametrize("row", MEMBERS)
def test_a_method_takes_the_old_keyword_and_the_new(row):
    path, _, old = row.rpartition(".")
    members = vars(pkgutil.resolve_name(f"dstrain.{path}")).values()
    methods = [
        f for f in filter(inspect.isfunction, members) if MEMBERS[row] in inspect.signature(f).parameters
    ]
    assert methods
    for method in methods:
        for keyword in (old, MEMBERS[row]):
            with pytest.raises(TypeError, match="missing") as refusal:
                method(**{keyword: None})
            assert f"'{MEMBERS[row]}'" not in str(refusal.value)


def test_a_renamed_field_is_read_and_replaced_by_its_old_name():
    context = MethodContext(twin="first", ranks=None, seed=0, micro_batches=None)
    assert (context.twin, context.hvp) == ("first", "first")
    assert dataclasses.replace(context, twin="second").hvp == "second"


@pytest.mark.parametrize("path", ["dstrain.cluster.nothing", "dstrain.jobs.worker", "dstrain.nothing"])
def test_what_never_existed_does_not_import(path):
    with pytest.raises(ModuleNotFoundError, match=path):
        importlib.import_module(path)


def test_every_form_of_import_works_as_the_first_one_of_a_process():
    script = """
import dstrain.jobs.train, sys
assert "torch" not in sys.modules and dstrain.jobs.train.train is dstrain.train
from dstrain.cluster import site
from dstrain.config.data import *
from dstrain.jobs.doctor import *
print(site.Site.__module__, Finding.__module__)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["dstrain.scheduler.site", "dstrain.preflight.diagnosis"], done.stderr


def test_the_project_imports_nothing_by_an_old_path():
    real = {old for old in MODULES if (ROOT / "dstrain" / old.replace(".", "/")).is_dir()}
    old = {f"dstrain.{path.replace(':', '.')}" for path in (MODULES | NAMES).keys() - real}
    files = [file for folder in ("dstrain", "tests", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    found = {
        (file.name, f"{node.module}.{name.name}")
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom)
        for name in node.names
        if {node.module, f"{node.module}.{name.name}"} & old
    }
    assert {name for name, _ in found} == {"plug_in.py"}, sorted(found)
