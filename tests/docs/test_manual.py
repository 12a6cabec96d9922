"""The manual's commands, configs and links are those of today's product."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer
import yaml

from dstrain import recipes
from dstrain.cli import app
from dstrain.config.loading import load_config, parse_assignments
from dstrain.methods.registry import BUILT_IN, method_class
from dstrain.models.hf.model_types import MODEL_TYPES
from dstrain.scheduler.site import Site

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LEAST = {"output": "run", "model": {"name": "model"}, "data": {"train": "rows.jsonl"}}


def blocks(page, *languages):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)
    return [text for language, text in fenced if language in languages]


def commands(text):
    for line in text.replace("\\\n", " ").splitlines():
        if found := re.search(r"(?:^|\s)dstrain (\w.*)", line.partition("# ")[0]):
            yield shlex.split(found[1].partition(" > ")[0])


def check_config(config):
    method_class(config.method.name).Settings.parse(config.method.settings, "method")


def check_command(words):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    values = command.make_context("dstrain", list(words)).params
    if "--" in words:
        return check_command(words[words.index("--") + 1 :])
    config, *overrides = values.get("words") or [values.get("config"), *(values.get("overrides") or ())]
    if config in recipes.names():
        check_config(load_config(config, overrides))
    elif not any(key.startswith("method.") for key in parse_assignments(overrides)):
        check_config(load_config(LEAST, overrides))
    return None


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_a_page_holds(page):
    for text in blocks(page, "sh", "bash"):
        for words in commands(text):
            check_command(words)
    for values in map(yaml.safe_load, blocks(page, "yaml")):
        if values.keys() <= Site.model_fields.keys():
            Site.parse(values)
        else:
            check_config(load_config(LEAST | values))
    for code in blocks(page, "python"):
        compile(code, str(page), "exec")
    for script in re.findall(r"benchmarks/\w+\.py", page.read_text()):
        assert (ROOT / script).is_file()
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_a_wrong_command_would_be_noticed():
    for line in (
        "dstrain train a.yaml --rank 2",
        "dstrain submit quickstart train.rate=1",
        "dstrain experts rout",
    ):
        with pytest.raises(Exception, match=r"--rank|train\.rate|rout"):
            check_command(*commands(line))


@pytest.mark.parametrize("name", recipes.names())
def test_a_recipe_and_its_command_parse(name):
    check_config(load_config(name))
    assert [check_command(words) for words in commands(recipes.text(name).replace("#  ", ""))] in ([], [None])


def test_the_readme_lists_every_page_and_each_method_has_one():
    listed = set(re.findall(r"docs/([\w-]+)\.md", PAGES[0].read_text()))
    assert listed == {page.stem for page in PAGES[1:]} > set(BUILT_IN)


def test_the_configuration_page_is_the_schema():
    writer = runpy.run_path(str(ROOT / "docs/write_configuration.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "run python docs/write_configuration.py"
    assert not re.findall(r"^\| (\S+) .*\|  \|$", writer["page"](), re.M), "each setting needs a docstring"


def test_the_listed_packed_types_are_those_of_the_table():
    rows = re.findall(
        r"^\| (Causal|Masked|Seq2seq)\b.*?\|(.*)", (ROOT / "docs/model-types.md").read_text(), re.M
    )
    listed = {name: family.lower() for family, names in rows for name in re.findall(r"`(.+?)`", names)}
    assert listed == {name: row.family for name, row in MODEL_TYPES.items() if row.family}
