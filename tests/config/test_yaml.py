"""YAML's traps: words that it would retype, and documents that grow without bound."""

import json
from pathlib import Path
from typing import Any

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from dstrain import UserError
from dstrain.config.loading import dump_config, load_config, parse_assignments, read_yaml
from dstrain.config.schema import Config, TrainConfig
from dstrain.config.yaml_text import MAX_BYTES, MAX_DEPTH, MAX_VALUES, parse_yaml
from dstrain.engine.ds_config import read_ds_config
from dstrain.methods.base import MethodSettings
from dstrain.scheduler.site import Site

LEAST = {"output": "run", "model": {"name": "some/model"}, "data": {"train": "rows.jsonl"}}
WORDS = [
    *(
        "2026-01-05",
        "2026-13-45",
        "2026-01-05T10:00:00Z",
        "12:30",
        "1:30.5",
        "007",
        "08",
        "0x10",
        "0o7",
        "0x_",
    ),
    *("1_000", "1e-4", "1e5", "1.10", "1.", "+1", "-0", ".5", ".inf", ".nan", "10", "0.5", "=", "9" * 5000),
    *("no", "On", "OFF", "yes", "true", "False"),
]


class PlugIn(MethodSettings):
    label: str = ""
    labels: tuple[str, ...] = ()
    count: int = 0
    anything: dict[str, Any] | None = None


@pytest.fixture
def write(tmp_path):
    def written(text):
        (tmp_path / "config.yaml").write_text(text, encoding="utf-8")
        return tmp_path / "config.yaml"

    return written


def on_a_rank(config):
    """The method's settings, which are only validated after the config has travelled as JSON."""
    return PlugIn.parse(Config.parse(json.loads(config.model_dump_json())).method.settings)


@pytest.mark.parametrize("word", WORDS, ids=lambda word: word[:20])
def test_a_text_setting_gets_the_word_as_it_was_typed(write, word):
    keys = ("output", "model.revision", "data.columns.task", "data.train", "experts.only", "method.label")
    text = "output: W\nmodel: {name: some/model, revision: W}\ndata: {train: W, columns: {task: W}}\n"
    text += "experts: {only: [W]}\nmethod: {label: W}\n"
    config = load_config(write(text.replace("W", word)))
    texts = config.output, config.model.revision, config.data.columns.task, config.data.train[0].path
    assert {*texts, *config.experts.only, on_a_rank(config).label} == {word}
    assert load_config(LEAST, [f"{key}={word}" for key in keys]) == config
    assert load_config(write(dump_config(config))) == config


@pytest.mark.parametrize(
    ("key", "word", "value"),
    [
        *(("steps", word, 10) for word in ("010", "+10", "1_0", "0xA", "0o12", "1e1", "10.0", "!!int 010")),
        ("steps", "08", 8),
        *(("lr", word, 1e-4) for word in ("1e-4", "1.0e-4", "1E-4", ".0001", "0.00010", "!!float 1e-4")),
        *(("gradient_checkpointing", word, True) for word in ("yes", "On", "TRUE", "true", "1")),
        *(("gradient_checkpointing", word, False) for word in ("no", "off", "False")),
        ("betas", "[0.90, 9e-1]", (0.9, 0.9)),
    ],
)
def test_a_number_or_a_switch_is_what_a_reader_takes_it_for(write, key, word, value):
    from_file = load_config(write(yaml.safe_dump(LEAST) + f"train:\n  {key}: {word}\n"))
    assert getattr(from_file.train, key) == value
    assert load_config(LEAST, [f"train.{key}={word}"]) == from_file


def test_a_plug_in_gets_each_setting_by_its_own_type():
    method = "method={labels: [no, 1.10], count: 010, anything: {a: no, b: 0.10, c: 'no', 007: '1.10'}}"
    settings = on_a_rank(load_config(LEAST, [method]))
    assert (settings.labels, settings.count) == (("no", "1.10"), 10)
    assert settings.anything == {"a": False, "b": 0.1, "c": "no", "007": "1.10"}


@pytest.mark.parametrize("text", ["*.jsonl", "run #2", "#", "|", ",", "@home", "&more"])
def test_a_word_on_the_command_line_needs_no_yaml_quotes(text):
    assert parse_assignments([f"key={text}"]) == {"key": text}


def test_a_site_file_keeps_its_times_and_numbers(write):
    site = Site.parse(read_yaml(write("time: 12:00:00\naccount: 0123\nqos: no\nnodes: 010")))
    assert (site.time, site.account, site.qos, site.nodes) == ("12:00:00", "0123", "no", 10)


@given(st.text(min_size=1) | st.text("0189_.:eExo+-", min_size=1), st.floats(0, 1e20))
@example("a\x85b", 1e-5)
@example("1e5", 1e17)
@example("null", 0)
def test_a_dump_by_this_version_or_the_release_reads_as_it_was_meant(text, number):
    config = load_config(
        LEAST | {"output": text, "train": {"lr": number}, "method": {"label": text, "x": number}}
    )
    assert load_config(parse_yaml(dump_config(config), "dump")) == config
    released = load_config(parse_yaml(yaml.safe_dump(config.model_dump(mode="json")), "dump"))
    assert (released.output, released.train, released.method.settings["x"]) == (text, config.train, number)


def test_the_release_s_own_configs_read_as_pyyaml_read_them():
    paths = list(Path(__file__).parents[1].glob("release/44e9c4d/**/config.yaml"))
    assert paths
    for path in paths:
        assert load_config(path) == Config.parse(yaml.safe_load(path.read_text()))


def test_anchors_and_merge_keys_work_and_an_override_changes_one_place(write):
    text = """
        output: run
        model: {name: some/model}
        data:
          columns: &columns {prompt: de}
          train:
          - &first {path: a.csv, split: x, columns: *columns}
          - {path: b.csv, <<: [{split: y}, *first]}
    """
    data = load_config(write(text), ["data.columns.prompt=fr"]).data
    assert [(each.path, each.split, each.columns.prompt) for each in data.train] == [
        ("a.csv", "x", "de"),
        ("b.csv", "y", "de"),
    ]


def repeated(first, form):
    levels = [f"  a{n}: &a{n} {form.replace('*', ', '.join([f'*a{n - 1}'] * 9))}" for n in range(1, 12)]
    return "\n".join(["method:", f"  a0: &a0 {first}", *levels])


REFUSED = {
    "nested aliases": (repeated("x", "[*]"), "too large.*100,000 keys and values"),
    "nested merges": (repeated("{x: 1}", "{<<: [*]}"), "too large"),
    "a long text repeated": (f"method: {{a: &a {'x' * 9999}, b: [{'*a,' * 999}]}}", "2 MiB of text"),
    "recursive alias": ("method: &a {b: *a}", "contains itself"),
    "recursive merge": ("method: &a {<<: *a}", "contains itself"),
    "deep nesting": ("method: " + "[" * 9999, f"more than {MAX_DEPTH} levels"),
    "binary": ("method: {a: !!binary aGk=}", "tag !!binary"),
    "set": ("method: !!set {a, b}", "tag !!set"),
    "python": ("method: !!python/name:os.getcwd ''", "tag !!python"),
    "wrong tag": ("train: {lr: !!float fast}", "tag !!float"),
    "list as a key": ("method: {[a]: b}", "a key must be a name"),
    "number as a key": ("train: {010: 1}", "Unknown setting 'train.010'"),
    "merged text": ("method: {<<: a}", "takes a mapping"),
    "bad escape": ('method: "\\UFFFFFFFF"', "not valid YAML"),
    "sexagesimal": ("train: {steps: 12:30}", "train.steps is '12:30', but it should be a valid integer"),
    "infinity": ("train: {lr: .inf}", "finite"),
    "list for text": ("deepspeed: [a]", "Put it in quotes"),
    "switch for a project": ("logging: {wandb: off}", "project's name"),
}


@pytest.mark.parametrize(("text", "message"), REFUSED.values(), ids=REFUSED)
def test_what_is_no_setting_is_refused_in_a_file_and_in_an_override(write, text, message):
    with pytest.raises(UserError, match=message):
        load_config(write(yaml.safe_dump(LEAST) + text))
    with pytest.raises(UserError, match=message):
        load_config(LEAST, [text.replace(":", "=", 1)])


def test_the_limits_hold_for_files_dicts_and_dotted_keys(write):
    recursive, doubled = {}, []
    recursive["again"] = recursive
    for _ in range(30):
        doubled = [doubled, doubled]
    for value, message in [(recursive, "itself"), (doubled, "too large"), ([0] * MAX_VALUES, "too large")]:
        with pytest.raises(UserError, match=message):
            load_config(LEAST | {"method": {"a": value}})
    with pytest.raises(UserError, match="levels deep"):
        load_config(LEAST, ["method" + ".a" * 9999 + "=1"])
    with pytest.raises(UserError, match="at most 2 MiB"):
        load_config(write("#" * (MAX_BYTES + 1)))
    for text, message in [(" " * (MAX_BYTES + 1), "at most 2 MiB"), ("[" * 99999, "not a DeepSpeed JSON")]:
        with pytest.raises(UserError, match=message):
            read_ds_config(str(write(text)), TrainConfig(), "fp32")
