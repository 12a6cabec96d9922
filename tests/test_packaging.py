"""The package as a whole: what it imports and when, what it names in strings, and its version."""

import ast
import pkgutil
import re
import runpy
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import setuptools
from typer.testing import CliRunner

from dstrain.cli import app

ROOT = Path(__file__).parents[1]
LIGHT = ("bench", "doctor", "evaluate", "experts", "lm_eval", "report", "submit", "train")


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
    extras = [declared["extras_require"][name] for name in ("lm-eval", "report", "retrieval", "wandb")]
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


def test_every_function_that_is_named_in_a_string_exists():
    """Ranks find their work by such names, which neither ruff nor mypy follows."""
    paths = set()
    for file in ROOT.glob("dstrain/**/*.py"):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        paths.update(re.findall(r'"(dstrain\.[\w.]+:\w+)"', file.read_text().replace("{__name__}", module)))
    assert "dstrain.training.trainer:train_on_rank" in paths
    assert all(callable(pkgutil.resolve_name(path)) for path in paths)


def test_the_commands_that_need_no_model_do_not_import_pytorch():
    modules = ", ".join(f"dstrain.api.{name}" for name in LIGHT)
    script = f"import sys, dstrain.cli, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
