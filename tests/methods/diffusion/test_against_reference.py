"""Real DeepSpeed on 1, 2 and 3 ranks gives the losses and gradients of unpacked, plain PyTorch."""

from functools import cache

import pytest

from dstrain.config.loading import load_config
from tests import tiny
from tests.launching import train_each, train_here
from tests.methods.diffusion.reference import PlainDiffusion
from tests.reference import assert_run_matches, logged

# The fourth step ends the epoch with two rows, so one of three ranks runs on filler.
CASES = {
    "one micro-batch": [],
    "several micro-batches": ["train.micro_batch_tokens=40"],
    "an example at a time": ["train.micro_batch_tokens=1"],
    "constant weights, smoothed": ["method.weighting=constant", "method.label_smoothing=0.1"],
    "1/t, two views": ["method.weighting=1/t", "method.views=2", "train.micro_batch_tokens=70"],
    "two views that often tie": ["method.views=2", "method.timesteps=2", "method.label_smoothing=0.2"],
    "bare": ["method.length_weight=0", "method.separator=false", "train.max_grad_norm=0"],
    "steps of tokens": ["train.batch_tokens=60", "train.seed=4000000000"],
    "checkpointed layers": ["train.gradient_checkpointing=true", "train.micro_batch_tokens=40"],
    "offloaded": ["deepspeed=zero3_offload", "train.micro_batch_tokens=40"],
    "resident": ["deepspeed=zero3_resident", "train.micro_batch_tokens=40"],
    "nothing stays gathered": [
        "deepspeed={tests}/engine/nothing_gathered.json",
        "train.micro_batch_tokens=40",
    ],
    **{
        model_type: [f"model.name={{{model_type}}}", "train.micro_batch_tokens=60"]
        for model_type in tiny.MASKED_TYPES
        if model_type != "xlm-roberta"  # the model of every other variant
    },
}


@pytest.fixture(scope="module")
def configs(make_config, masked_model, pairs, pytestconfig, tmp_path_factory):
    places = {name: masked_model(name) for name in tiny.MASKED_TYPES} | {
        "tests": pytestconfig.rootpath / "tests"
    }
    # A large epsilon keeps Adam from blowing rounding noise up into whole steps, as for a key's bias.
    common = ["train.eps=1e-4", f"data.valid={pairs / 'valid.jsonl'}", "validation.samples=1"]
    folder = tmp_path_factory.mktemp("reference")
    return {
        case: make_config(folder / str(number), *common, *(item.format(**places) for item in overrides))
        for number, (case, overrides) in enumerate(CASES.items())
    }


@pytest.fixture(scope="module")
def reference(configs):
    @cache
    def trained(case):
        plain = PlainDiffusion(configs[case])
        return plain.trace(), plain.step_loss(0, tiny.make_rows(5, seed=1)).item()

    return trained


@pytest.fixture(scope="module", params=[1, 2, 3], ids="on_{}_ranks".format)
def runs(request, configs):
    ranks = request.param
    placed = [load_config(config, [f"output={config.output}-on-{ranks}"]) for config in configs.values()]
    outcomes = map(train_here, placed) if ranks == 1 else train_each(placed, ranks)
    return {case: outcome.output for case, outcome in zip(CASES, outcomes, strict=True)}


@pytest.mark.parametrize("case", CASES)
def test_a_run_equals_the_reference(case, runs, reference):
    trace, valid_loss = reference(case)
    assert_run_matches(runs[case], trace)
    assert logged(runs[case], "valid_loss")[-1] == pytest.approx(valid_loss, rel=1e-4)
