"""A stopped run continues as if it had never stopped."""

import shutil

import pytest
import torch

import dstrain
from dstrain.config.loading import load_config
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import read_jsonl
from tests import tiny
from tests.launching import train_each, train_here
from tests.reference import assert_close_overall, logged, saved_tensors

# Step 3 is in the middle of an epoch of four steps.
RUN = ("train.steps=7", "train.schedule=cosine", "train.warmup_steps=2", "train.eps=1e-4")
STOP = "train.stop_after=3"
NOISY = (*RUN, "model.dropout=0.2", "train.micro_batch_tokens=40")

SAME_LAYOUT = {
    f"{precision} {name}": (*NOISY, f"train.precision={precision}", f"deepspeed={name}")
    for precision in ("fp32", "bf16")
    for name in ("zero3", "zero3_offload", "zero3_resident")
} | {
    "trimmed bf16": (*NOISY, "train.precision=bf16", "model.trim_vocab=true"),
    "a method with state": (*NOISY, "method.name=tests.training.methods:Counting"),
    "after a skipped step": (*NOISY, "method.name=tests.training.methods:Diverging", "method.bad_steps=[2]"),
}


def timeless(run):
    return [line | {"tokens_per_s": None} for line in read_jsonl(run / "metrics.jsonl")]


@pytest.fixture(scope="module")
def runs(make_config, tmp_path_factory):
    """Every run of the two tests below, in one launch of two ranks and one of three."""
    root = tmp_path_factory.mktemp("resume")
    same_layout = [
        make_config(root / case / name, *settings, *extra)
        for case, settings in SAME_LAYOUT.items()
        for name, extra in (("unbroken", ()), ("resumed", (STOP,)), ("resumed", ()))
    ]
    moved = {name: make_config(root / name, *RUN) for name in ("unbroken", "2 to 3", "3 to 1", "1 to 2")}
    freely = ["train.micro_batch_tokens=30", "deepspeed=zero3_offload", "checkpoint.keep=1"]
    train_here(moved["unbroken"])
    train_here(moved["1 to 2"], STOP)
    train_each([*same_layout, load_config(moved["2 to 3"], [STOP]), moved["1 to 2"]], ranks=2)
    train_each([load_config(moved["2 to 3"], freely), load_config(moved["3 to 1"], [STOP])], ranks=3)
    train_here(moved["3 to 1"], *freely)
    return root


@pytest.mark.parametrize("case", SAME_LAYOUT)
def test_on_the_same_layout_a_resume_is_bit_identical(runs, case):
    unbroken, resumed = runs / case / "unbroken", runs / case / "resumed"
    assert RunFolder(resumed).checkpoint_steps() == [3, 7]
    assert timeless(resumed) == timeless(unbroken)
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(
            saved_tensors(resumed, kind), saved_tensors(unbroken, kind), rtol=0, atol=0
        )
    assert (resumed / "model/model.safetensors").read_bytes() == (
        unbroken / "model/model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("move", ["2 to 3", "3 to 1", "1 to 2"])
def test_on_other_ranks_a_resume_is_the_same_run(runs, move):
    for key in ("step", "lr", "tokens", "loss", "grad_norm"):
        assert logged(runs / move, key) == pytest.approx(logged(runs / "unbroken", key), rel=1e-4)
    assert_close_overall(saved_tensors(runs / move), saved_tensors(runs / "unbroken"))


def test_dropout_is_really_on_in_those_runs(runs):
    assert logged(runs / "fp32 zero3/unbroken", "loss")[0] != pytest.approx(
        logged(runs / "unbroken", "loss")[0]
    )


@pytest.fixture
def stopped(make_config, pairs, masked_model, tmp_path):
    """The config of a run that has stopped at step 3, on its own copies of the data and the model."""
    data, model = (
        shutil.copy(pairs / "train.jsonl", tmp_path),
        shutil.copytree(masked_model(), tmp_path / "base"),
    )
    config = make_config(tmp_path / "run", *RUN, f"data.train={data}", f"model.name={model}")
    assert not train_here(config, STOP).finished
    return config


def test_steps_logged_after_the_checkpoint_are_logged_once(stopped, runs, tmp_path):
    with (tmp_path / "run/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 4, "loss": 1.0}\n{"step": 5, "lo')
    train_here(tmp_path / "run/config.yaml", "train.stop_after=null")
    assert timeless(tmp_path / "run") == timeless(runs / "unbroken")


def test_a_finished_run_says_so_and_more_steps_continue_it(stopped, tmp_path, messages):
    train_here(stopped)
    finished = (tmp_path / "run/metrics.jsonl").read_bytes()
    assert train_here(stopped).finished
    assert "already finished" in messages()
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == finished

    longer = train_here(stopped, "train.steps=12")
    assert "grows from 7 to 12 steps" in messages()
    assert logged(longer.output, "step") == list(range(1, 13))
    assert logged(longer.output, "lr")[7] == pytest.approx(1e-2 / 2)  # halfway down the longer cosine
    assert dstrain.status(longer.output).state == "finished"


def test_a_lost_export_is_made_again(stopped, tmp_path):
    exported = train_here(stopped).model
    weights = (tmp_path / "run/model/model.safetensors").read_bytes()
    shutil.rmtree(exported)
    train_here(stopped)
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == weights


def test_a_finished_model_is_not_overwritten_when_its_checkpoints_are_gone(stopped, tmp_path):
    train_here(stopped)
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(dstrain.UserError, match="has a finished model"):
        train_here(stopped)


def test_a_changed_config_is_refused_with_the_difference_until_accepted(stopped, tmp_path):
    before = (tmp_path / "run/config.yaml").read_text()
    changes = ("train.lr=0.5", "method.views=2", "train.steps=6", "train.batch_size=5")
    with pytest.raises(dstrain.UserError) as refusal:
        train_here(stopped, *changes)
    for line in (
        "train.lr: 0.01 -> 0.5",
        "method.views: 1 -> 2",
        "steps: 7 -> 6",
        "size: 7 -> 5",
        "--accept-changes",
    ):
        assert line in str(refusal.value)
    assert (tmp_path / "run/config.yaml").read_text() == before

    train_here(stopped, *changes, "train.stop_after=4", accept_changes=True)
    assert train_here(stopped, *changes).finished


def test_a_change_to_what_is_trained_cannot_be_accepted(stopped):
    with pytest.raises(dstrain.UserError, match="trains other weights"):
        train_here(stopped, "method.length_weight=0", accept_changes=True)


def test_changed_data_is_refused_and_moved_data_is_not(stopped, tmp_path):
    moved = (tmp_path / "train.jsonl").rename(tmp_path / "moved.jsonl")
    tiny.write_rows(tmp_path / "train.jsonl", tiny.make_rows(24))
    with pytest.raises(dstrain.UserError, match=r"training data: 23 examples.*24 examples"):
        train_here(stopped)
    assert train_here(stopped, f"data.train={moved}", "method.decoding.steps=2").finished


def test_another_base_model_is_refused(stopped, tmp_path):
    tiny.save_masked_model(tmp_path / "base", seed=1)
    with pytest.raises(dstrain.UserError, match="base model"):
        train_here(stopped)
