"""Which runs are averaged, and what their groups are called."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dstrain.config.loading import load_config
from dstrain.errors import UserError
from dstrain.studies.groups import find_runs, group_runs
from dstrain.studies.labels import canonical, short_values
from dstrain.studies.sweeps.folder import Attempt, find_sweep
from tests.studies.synthetic import config_for, write_run, write_sweep

RELEASE = Path(__file__).parents[1] / "release/44e9c4d"


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(name, seed, *overrides, **options):
    return write_run(config_for(name, f"train.seed={seed}", *overrides), **options)


def grouped(*arguments):
    return group_runs(find_runs(arguments))


def seeds(*arguments):
    return {group.label: [run.seed for run in group.runs] for group in grouped(*arguments).groups}


def test_a_sweep_has_a_group_for_each_combination():
    sweep = write_sweep(Path("my"), ["train.lr=1e-4,3e-4"], [[1, 2], [3, 4]])
    expected = {"train.lr=0.0001": [0, 1], "train.lr=0.0003": [0, 1]}
    assert (
        seeds(sweep)
        == seeds(*sorted(sweep.glob("*/seed-*")))
        == seeds(*sorted(sweep.glob("train*")))
        == expected
    )
    twice = grouped("my/train.lr=0.0003/seed-1", sweep, sweep.absolute())
    assert not twice.left_out and [len(group.runs) for group in twice.groups] == [2, 2]


def test_settings_without_effect_and_defaults_written_out_make_no_difference():
    others = ["logging.tensorboard=true", "checkpoint.keep=9", "deepspeed=zero3_offload", "data.workers=2"]
    defaults = ["train.batch_size=64", "train.epochs=1", "train.warmup_ratio=0.01", "data.max_length=512"]
    defaults += ["train.precision=fp32", "model.adapter.alpha=16", "method.prompt_weight=0.0"]
    lora, moved = "model.adapter.rank=16", ["data.train=/moved.jsonl", "model.name=/copy"]
    runs = [run("a", 0, lora), run("b", 1, lora, *others), run("c", 2, lora, *defaults)]
    runs.append(run("d", 3, lora, *moved, data="'/data/train.jsonl'", base="org/base"))
    shutil.rmtree("b/checkpoints")
    assert seeds(*runs) == {"a (+3)": [0, 1, 2, 3]}


def test_a_key_that_a_sweep_varies_always_counts():
    sweep = write_sweep(Path("my"), ["train.micro_batch_tokens=64,128"], [[1], [2]])
    assert seeds(sweep) == {"train.micro_batch_tokens=64": [0], "train.micro_batch_tokens=128": [0]}


def test_keys_that_change_together_or_belong_to_one_method_stay_out_of_labels():
    sft = write_sweep(Path("sft"), [], [[1, 2]], "method.prompt_weight=0.5", "train.lr=0.1")
    vary = ["method.freeze=true,false"]
    bilevel = write_sweep(Path("bi"), vary, [[1, 2], [3, 4]], "method.name=bilevel", "method.inner_steps=2")
    lora = run("lora", 0, "method.prompt_weight=0.5", "train.lr=0.1", "model.adapter.rank=4")
    grouping = grouped(sft, bilevel)
    assert [group.label for group in grouping.groups] == [
        "method.name=sft",
        "method.name=bilevel, method.freeze=true",
        "method.name=bilevel, method.freeze=false",
    ]
    assert grouping.also_differing == ["train.lr"]
    assert list(seeds(sft, lora)) == ["model.adapter.kind=null", "model.adapter.kind=lora"]


def test_a_config_of_the_release_joins_one_that_has_todays_keys():
    old = yaml.safe_load((RELEASE / "runs/sft/config.yaml").read_text())
    first = write_run(load_config(old, ["output=old"]))
    (first / "config.yaml").write_text(yaml.safe_dump(old))
    today = load_config(old, ["data.truncation=keep_task", "data.order=auto", "method.source_language=null"])
    second = write_run(load_config(today, ["output=new", "train.seed=1"]))
    other = write_run(load_config(today, ["output=other", "method.source_language=de"]))
    assert seeds(first, second, other) == {
        "method.source_language=null": [0, 1],
        "method.source_language=de": [0],
    }


def test_data_seed_counts_unless_it_follows_the_seed():
    following = [run(f"f{seed}", seed, f"data.seed={seed}", data=f"sample {seed}") for seed in range(3)]
    fixed = [run(f"x{seed}", seed, "data.seed=1", "train.lr=0.5") for seed in range(3)]
    assert seeds(*following) == {"f0 (+2)": [0, 1, 2]}
    assert "each seed was trained on other rows" in grouped(*following).notes[0]
    assert seeds(*following, *fixed) == {"data.seed=train.seed": [0, 1, 2], "data.seed=1": [0, 1, 2]}
    assert seeds(following[0], run("g", 0, "data.seed=1")) == {"data.seed=0": [0], "data.seed=1": [0]}


@pytest.mark.parametrize(("changed", "key"), [("data", "data version"), ("base", "base version")])
def test_other_fingerprints_under_the_same_names_are_not_averaged(changed, key):
    runs = run("a", 0), run("b", 1), run("c", 2, **{changed: "edited"})
    assert seeds(*runs) == {f"{key}=1": [0, 1], f"{key}=2": [2]}
    assert "a and c name the same" in grouped(*runs).notes[0]
    assert key in grouped(runs[0], run("d", 0, "train.lr=1", **{changed: "edited"})).notes[0]


def test_runs_that_are_unfinished_or_repeat_a_seed_are_left_out_with_a_reason():
    sweep = find_sweep(write_sweep(Path("my"), [], [[1, ..., ..., 4, 5]]))
    sweep.record(sweep.runs[2], Attempt(error="Out of memory."))
    Path("my/seed-3/config.yaml").write_text("[")
    with Path("my/seed-4/metrics.jsonl").open("a") as longer:
        longer.write('{"step": 5}\n')
    grouping = grouped("my", run("again", 0), run("early", 7, step=3))
    assert "cannot be read" in grouping.left_out.pop("my/seed-3")
    assert grouping.left_out == {
        "my/seed-1": "has not begun",
        "my/seed-2": "failed",
        "my/seed-4": "stopped at step 5 of 4",
        "early": "stopped at step 3 of 4",
        "again": "has the same settings and seed as my/seed-0",
    }
    assert [run.name for group in grouping.groups for run in group.runs] == ["my/seed-0"]


def test_a_library_has_its_experts_settings_and_needs_all_of_them():
    for seed in range(3):
        for config in shutil.copytree(RELEASE / "library", Path(f"l{seed}")).glob("runs/*/config.yaml"):
            config.write_text(
                config.read_text().replace("seed: 0\n  precision", f"seed: {seed}\n  precision")
            )
    for folder in list(Path("l2").glob("*/animals-*")):
        shutil.rmtree(folder)
    assert seeds("l0", "l1", "l2", run("plain", 0)) == {"kind=library": [0, 1], "kind=run": [0]}
    assert grouped("l0", "l2").left_out == {"l2": "has 1 of the 2 experts of l0"}
    shutil.rmtree(next(Path("l1").glob("experts/animals-*")))
    assert grouped("l1").left_out == {"l1": "has not finished the expert 'animals'"}


def test_other_arguments_are_models_or_mistakes():
    run("mine", 0)
    with pytest.raises(UserError, match=r"mien is not the folder of a run.*Did you mean 'mine'"):
        find_runs(["mien"])
    groups = group_runs(find_runs(["org/a", "mine", "org/b"], models=True)).groups
    assert [group.label for group in groups] == ["org/a", "mine", "org/b"]


@pytest.mark.parametrize(
    ("key", "values", "expected"),
    [
        ("model.name", ["org/small", "/scratch/me/models/large"], ["small", "large"]),
        ("model.name", ["a/m", "b/m", "m"], ["a/m", "b/m", "m"]),
        ("data.train", [["/d/a", "/d/b"], ["/d/a", "/d/b", "/d/c"]], ["…", "… + c"]),
        ("data.train", ["/d/a", ["/d/a", "/d/b"]], ["a", "a + b"]),
        ("data.train", [{"path": "/d/a", "task": "t", "weight": w} for w in (1, 2)],
         ["a (weight=1)", "a (weight=2)"]),
        ("method.chat_template", ["x" * 30 + middle + "y" * 30 for middle in "ab"],
         [f"{'x' * 19}…{'y' * 20} #{number}" for number in (1, 2)]),
    ],
)  # fmt: skip
def test_long_values_are_shortened(key, values, expected):
    assert short_values(key, values) == expected


PATHS = st.text("ab/.", min_size=1, max_size=60)


@given(st.lists(PATHS | st.lists(PATHS, min_size=1, max_size=3), min_size=1, max_size=5))
def test_values_have_the_same_label_only_if_they_are_equal(values):
    labels = short_values("data.train", values)
    assert len(set(labels)) == len(set(zip(labels, map(canonical, values), strict=True)))
    assert max(map(len, labels)) < 45


def test_a_table_of_kept_scores_needs_no_torch():
    write_sweep(Path("my"), ["train.lr=1,2"], [[1, 2], [3, 5]])
    code = "import sys, dstrain; dstrain.compare('my', output='my.tex'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
