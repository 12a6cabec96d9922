"""`setup.py` declares what the code imports, and the version is the same everywhere."""

import ast
import re
import runpy
import sys
from importlib import metadata
from pathlib import Path

import pytest
import setuptools
from typer.testing import CliRunner

from dstrain.cli import app

ROOT = Path(__file__).parents[1]


@pytest.fixture
def declared(monkeypatch):
    """The arguments of `setup`."""
    arguments = {}
    monkeypatch.setattr(setuptools, "setup", arguments.update)
    monkeypatch.chdir(ROOT)
    runpy.run_path("setup.py")
    return arguments


def normal(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_every_imported_library_is_declared(declared):
    nodes = [node for file in ROOT.glob("dstrain/**/*.py") for node in ast.walk(ast.parse(file.read_text()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    libraries = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"dstrain"}
    extras = [declared["extras_require"][name] for name in ("report", "retrieval", "wandb")]
    names = {*map(normal, declared["install_requires"]), *(normal(one) for extra in extras for one in extra)}
    provided = {
        module
        for module, owners in metadata.packages_distributions().items()
        if names & {*map(normal, owners)}
    }
    assert libraries - provided == {"triton"}  # torch installs the one that fits it, where there is one


def test_the_command_shows_the_version_that_the_changelog_and_the_package_have(declared):
    shown = CliRunner().invoke(app, ["--version"])
    assert (shown.exit_code, shown.output) == (0, f"dstrain {declared['version']}\n")
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]
    assert declared["version"].partition(".dev")[0] == newest
