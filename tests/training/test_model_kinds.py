"""One model type of each kind on two ranks, judged by plain transformers as in benchmarks/model_types.py."""

import os
from functools import cache
from unittest import mock

import pytest

import dstrain
from dstrain.config.loading import load_config
from dstrain.errors import UserError
from dstrain.training.trainer import Trainer
from tests import tiny
from tests.launching import only_rank, train_each, train_here
from tests.plain_types import assert_like_transformers
from tests.reference import logged
from tests.tiny_types import save_tiny

SFT, CHECKPOINTED = "method.name=sft", "train.gradient_checkpointing=true"
BALANCED = "train.router_loss_weight=0.5"
MANY_EXPERTS = {"num_experts": 32}
"""More than a micro-batch has tokens, so each rank leaves some unused, and not the same ones."""

KINDS = {
    "dense": ("glm4", "causal", {}, [SFT]),
    "experts": ("qwen3_moe", "causal", MANY_EXPERTS, [SFT, BALANCED, CHECKPOINTED]),
    "experts of an odd width": ("olmoe", "causal", {"intermediate_size": 22}, [SFT]),
    "latent attention": ("deepseek_v3", "causal", {}, [SFT]),
    "sinks": ("gpt_oss", "causal", {}, [SFT]),
    "hybrid": ("jamba", "causal", {}, [SFT, BALANCED, CHECKPOINTED]),
    "masked": ("modernbert", "masked", {}, ["method.canvas=4"]),
    "seq2seq": ("t5gemma", "seq2seq", {}, [SFT]),
    "a module for each expert": ("switch_transformers", "seq2seq", MANY_EXPERTS, [SFT, BALANCED]),
}
LAYER_DROP = ("m2m_100", "seq2seq", {"encoder_layerdrop": 0.5, "decoder_layerdrop": 0.5})
NO_DROPOUT = {"dropout": 0.0, "attention_dropout": 0.0}
RUNS = {
    **KINDS,
    "LayerDrop": (*LAYER_DROP[:2], LAYER_DROP[2] | NO_DROPOUT, [SFT, "model.dropout=null", "train.steps=4"]),
    "LayerDrop and dropout": (*LAYER_DROP, [SFT, "model.dropout=0.2", "train.steps=4"]),
    "experts under diffusion": (
        "mixtral",
        "causal",
        {},
        ["method={name: diffusion, block_size: 4}", BALANCED],
    ),
}


@pytest.fixture(scope="module")
def configure(make_config, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("kinds")
    rows = tiny.write_rows(scratch / "rows.jsonl", tiny.make_rows(12, longest=4))
    saved = cache(lambda name: save_tiny(scratch / name, *RUNS[name][:2], **RUNS[name][2]))

    def make(name, run="two ranks", *overrides):
        # Three examples in four micro-batches: one rank runs filler.
        settings = [f"model.name={saved(name)}", f"data.train={rows}", "train.micro_batch_tokens=1"]
        settings += ["train.steps=2", "train.batch_size=3", "train.lr=3e-3", "train.eps=1e-4"]
        return load_config(make_config(scratch / run / name, *settings, *RUNS[name][3]), overrides).anchored()

    return make


@pytest.fixture(scope="module")
def on_two_ranks(configure):
    configs = {name: configure(name) for name in RUNS}
    train_each(list(configs.values()), ranks=2)
    return configs


@pytest.mark.parametrize("name", KINDS)
def test_a_kind_trains_and_exports_as_in_plain_transformers(on_two_ranks, name):
    assert_like_transformers(on_two_ranks[name])


@pytest.mark.parametrize("name", ["experts", "hybrid", "experts under diffusion", "LayerDrop"])
def test_a_step_is_the_same_in_one_batch_on_one_rank(on_two_ranks, configure, name):
    alone = train_here(configure(name, "one rank", "train.micro_batch_tokens=4096"))
    for key in ["loss", "grad_norm", *["router_loss"] * (name != "LayerDrop")]:
        values = logged(alone.output, key)
        assert None not in values and logged(on_two_ranks[name].output, key) == pytest.approx(
            values, rel=1e-4
        )


def test_layers_are_dropped_unless_dropout_is_zero(on_two_ranks, configure):
    without = configure("LayerDrop", "no LayerDrop", "model.dropout=0")
    train_here(without)
    assert_like_transformers(without)
    for name in ("LayerDrop", "LayerDrop and dropout"):
        losses = logged(on_two_ranks[name].output, "loss")
        assert len(losses) == 4 and losses != pytest.approx(logged(without.output, "loss"), rel=1e-3)


def test_the_routers_loss_can_be_turned_off(configure):
    config = configure("experts", "unbalanced", "train.router_loss_weight=0")
    train_here(config)
    assert logged(config.output, "router_loss") == [None, None]
    assert_like_transformers(config)


def test_a_run_that_began_without_the_routers_loss_goes_on_without_it(configure):
    config = configure("experts of an odd width", "resumed", "train.steps=3")
    early = Trainer(load_config(config, ["train.router_loss_weight=0", "train.stop_after=1"]), only_rank())
    del early.record.config["train"]["router_loss_weight"]  # as version 0.1 wrote it
    with mock.patch.dict(os.environ):
        early.run(accept_changes=False)
    train_here(config, "train.stop_after=2")
    with pytest.raises(UserError, match=r"router_loss_weight: 0\.0 -> 0\.5"):
        train_here(config, BALANCED)
    train_here(config)
    assert logged(config.output, "router_loss") == [None] * 3


@pytest.mark.parametrize(
    ("kind", "message"),
    [("xlnet", "would see the tokens that it is to predict"), ("ctrl", "gradient_checkpointing=false")],
)
def test_what_a_type_cannot_do_is_refused(configure, tmp_path, kind, message):
    with pytest.raises(UserError, match=message):
        train_here(configure("dense", "refused", f"model.name={save_tiny(tmp_path, kind)}", CHECKPOINTED))


@pytest.mark.parametrize("name", ["dense", "latent attention"])
def test_a_weight_for_a_loss_that_the_model_lacks_is_refused(configure, name):
    with pytest.raises(UserError, match="has no load-balancing loss"):
        train_here(configure(name, "refused", BALANCED))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in KINDS if name != "masked"])
def test_a_kind_trains_in_bf16_on_a_gpu(configure, name):
    config = configure(name, "gpu", "train.precision=bf16", "train.micro_batch_tokens=4096")
    outcome = dstrain.train(config, ranks=1)
    assert_like_transformers(config, tolerance=0.15)
    assert len(dstrain.load(outcome.model).generate(["eins zwei", "rot"], max_new_tokens=3)) == 2
