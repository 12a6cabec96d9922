from functools import partial

import numpy as np
import pytest
import transformers

import dstrain
from dstrain.data.example import Example
from dstrain.data.fitting import Limits, fit
from dstrain.data.tally import Tally
from dstrain.data.tokens import Role
from dstrain.methods.cmlm.method import Cmlm
from dstrain.runs.base_model import base_files, base_meta_model
from dstrain.runs.folder import open_run
from dstrain.runs.jsonl import read_jsonl
from dstrain.storage.tensors import read_whole
from dstrain.training.spec import build_run_spec
from tests import tiny
from tests.launching import train_each, train_here
from tests.methods.cmlm import plain
from tests.reference import assert_run_matches, logged, train_plainly

CMLM = ("method.name=cmlm", "train.steps=2", "train.eps=1e-4")


def uneven_weights(example):
    """Some response tokens count twice and some not at all, and the prompt counts half."""
    return np.where(example.roles == Role.PROMPT, 0.5, np.arange(len(example)) % 3)


class Uneven(Cmlm):
    def token_weights(self, example):
        return uneven_weights(example)


def plain_trace(config, **options):
    spec = build_run_spec(config)
    method = spec.method
    model = transformers.AutoModelForMaskedLM.from_pretrained(config.model.name).eval()
    meta_model = base_meta_model(config, method, base_files(config.model))
    head = read_whole(meta_model.weights, "heads.length.weight").clone().requires_grad_()
    weights = meta_model.network.weights()
    names = [name for name in weights if name.startswith("model.") and weights[name].requires_grad]
    parameters = {name: model.get_parameter(name.removeprefix("model.")) for name in names}

    step_loss = partial(plain.step_loss, model, head, spec, **options)
    rates = [spec.schedule.rate(step) for step in range(1, spec.schedule.steps + 1)]
    return train_plainly({**parameters, "heads.length.weight": head}, step_loss, rates, config.train)


@pytest.mark.parametrize("model_type", tiny.REPLACEABLE_TYPES)
def test_packed_training_equals_plain_transformers(make_config, masked_model, tmp_path, model_type):
    config = make_config(tmp_path, *CMLM, f"model.name={masked_model(model_type)}")
    train_here(config)
    assert_run_matches(tmp_path, plain_trace(config))


def test_a_subclass_s_token_weights_reach_the_loss(make_config, tmp_path):
    config = make_config(tmp_path, *CMLM, f"method.name={__name__}:Uneven", "method.source_masking=0.5")
    train_here(config)
    assert_run_matches(tmp_path, plain_trace(config, weigh=uneven_weights))


def test_two_ranks_equal_plain_transformers(make_config, masked_model, tmp_path):
    variants = [
        ["train.micro_batch_tokens=40"],
        ["train.gradient_checkpointing=true", f"model.name={masked_model('modernbert')}"],
        ["train.batch_size=1"],  # one rank has only filler
    ]
    configs = [make_config(tmp_path / str(index), *CMLM, *variant) for index, variant in enumerate(variants)]
    train_each(configs, ranks=2)
    for config in configs:
        assert_run_matches(config.output, plain_trace(config))


def test_a_prompt_that_was_cut_does_not_teach_the_length_head(make_config, tmp_path):
    method = build_run_spec(make_config(tmp_path, *CMLM, "data.max_length=24")).method
    rows = [Example("eins " * 40, "one two"), Example("eins", "one"), Example("zwei", "two")]
    examples = [
        fit(row, tokens, method.layout, Limits(24), Tally())[0][1]
        for row, tokens in zip(rows, method.layout(rows), strict=True)
    ]
    assert method.terms(examples)["length"].divisor == 2


def test_the_expected_divisor_is_the_mean_of_the_drawn_ones(make_config, tmp_path):
    spec = build_run_spec(make_config(tmp_path, *CMLM))
    examples = [spec.train[index] for index in range(20)]
    drawn = [spec.method.terms_at(examples, 0, step)["tokens"].divisor for step in range(200)]
    assert np.mean(drawn) == pytest.approx(spec.method.terms(examples)["tokens"].divisor, rel=0.03)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_export_generates_what_the_sharded_model_did(make_config, pairs, tmp_path, precision):
    overrides = [
        f"data.valid={pairs / 'valid.jsonl'}",
        "model.trim_vocab=true",
        f"train.precision={precision}",
    ]
    outcome = train_here(make_config(tmp_path, *CMLM, *overrides))
    samples = [sample for line in read_jsonl(open_run(tmp_path).samples) for sample in line["samples"]]
    model = dstrain.load(outcome.model, precision=precision)
    assert model.generate([sample["prompt"] for sample in samples]) == [s["prediction"] for s in samples]
    assert len(samples) == 4
    assert np.isfinite(logged(tmp_path, "valid_loss")[-1])
