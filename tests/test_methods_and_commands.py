"""Every method works with every command, or is refused in words."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest

import dstrain
from dstrain.api.bench import bench
from dstrain.api.preview import preview
from dstrain.config.loading import load_config
from dstrain.methods.registry import BUILT_IN
from tests.experts.samples import fill_here
from tests.launching import train_here
from tests.methods.bilevel.tasks import write_tasks

SHORT = {"decoding": {"max_new_tokens": 2}}
BILEVEL = {"name": "bilevel", "inner_steps": 1, "prefix_length": 3, "outer_batch_size": 2, **SHORT}
METHODS = {
    "diffusion, masked": ("xlm-roberta", {"name": "diffusion"}),
    "diffusion, causal": ("llama", {"name": "diffusion", "canvas": 4, **SHORT}),
    "diffusion, blocks": ("llama", {"name": "diffusion", "block_size": 2, **SHORT}),
    "cmlm": ("xlm-roberta", {"name": "cmlm"}),
    "sft, causal": ("llama", {"name": "sft", **SHORT}),
    "sft, seq2seq": ("t5", {"name": "sft", **SHORT}),
    "bilevel, causal": ("llama", BILEVEL),
    "bilevel, seq2seq": ("t5", BILEVEL),
}


def train_and_use(config, rows):
    model = train_here(config).model
    assert dstrain.evaluate(model, rows, ["loss", "chrf"], limit=2, draws=2)["loss"] > 0


def use_adapter(kind):
    return lambda config, rows: train_and_use(load_config(config, [f"model.adapter.kind={kind}"]), rows)


def use_experts(config, rows):
    library = fill_here(config, f"experts={{embedder: {os.environ['EMBEDDER']}, only: task1_a}}").library
    assert dstrain.evaluate(library, rows, ["loss"], limit=2)["loss"] > 0


def use_bench(config, rows):
    assert bench(config, ranks=1, steps=1, warmup=1)["tokens_per_s"] > 0


def use_plan(config, rows):
    assert dstrain.plan(config).host_bytes_per_node > 0


def use_preview(config, rows):
    assert preview(config).samples


COMMANDS = {
    "train": train_and_use,
    "lora": use_adapter("lora"),
    "bottleneck": use_adapter("bottleneck"),
    "experts": use_experts,
    "bench": use_bench,
    "plan": use_plan,
    "preview": use_preview,
}
REFUSALS = {
    (method, "experts"): "Experts are trained with method.name=sft"
    for method in METHODS
    if "sft" not in method
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


def test_the_table_has_every_method():
    assert {method["name"] for _, method in METHODS.values()} == BUILT_IN.keys()


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("name", METHODS)
def test_a_pair_works_or_is_refused(masked_model, lm, embedder, tasks, pairs, tmp_path, name, command):
    kind, method = METHODS[name]
    values = {
        "output": str(tmp_path / "run"),
        "model": {"name": str(masked_model() if kind == "xlm-roberta" else lm(kind))},
        "method": method,
        "data": {"train": str(tasks)} | ({"max_length": 160} if method is BILEVEL else {}),
        "train": {"steps": 2, "batch_size": 3, "precision": "fp32"},
    }
    refusal = REFUSALS.get((name, command))
    with (
        mock.patch.dict(os.environ, EMBEDDER=str(embedder)),
        pytest.raises(dstrain.UserError, match=refusal) if refusal else nullcontext(),
    ):
        COMMANDS[command](load_config(values), pairs / "valid.jsonl")
