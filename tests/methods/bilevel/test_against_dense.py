"""The sharded outer step against double backward through a whole stock model."""

import json
from functools import cache
from types import SimpleNamespace

import peft
import pytest
import torch

from dstrain.checkpoint.shards import Checkpoint
from dstrain.data.order import ExampleOrder
from dstrain.models.adapters.lora import Lora
from dstrain.runs.folder import open_run
from dstrain.storage.tensors import read_whole
from dstrain.training.spec import build_run_spec
from tests.launching import train_each, train_here
from tests.methods.bilevel.dense import OuterProblem
from tests.tiny_lms import load_stock

VARIANTS = [f"{kind} {form}" for kind in ("embedder", "extractor") for form in ("dp", "ic")]
NEUMANN_STEPS = 3
SETTINGS = {
    "plain": (),
    "lora": ("model.adapter={kind: lora, rank: 2}", "train.gradient_checkpointing=true"),
    "resident": ("deepspeed=zero3_resident",),
    "offload": ("deepspeed=zero3_offload",),
}
CORE = [(kind, variant, "plain") for kind in ("t5", "llama") for variant in VARIANTS]
CASES = {
    1: [*CORE, *[(kind, "extractor dp", "plain") for kind in ("gpt2", "gemma2", "opt", "bloom", "bart")]],
    2: [*CORE, ("llama", "embedder ic", "lora"), ("t5", "embedder dp", "resident")],
    3: [*CORE, ("flan", "extractor ic", "lora"), ("llama", "embedder dp", "offload")],
}
BUDGETS = {1: 300, 2: 100, 3: 4096}
"""A few micro-batches; an example in each, and filler; one micro-batch, whose graph is kept."""


def stock_model(config, spec):
    model = load_stock(config.model.name)
    if adapter := config.model.adapter:
        lora = Lora.from_weights(spec.meta_model().weights, adapter)
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=2, target_modules=lora.layers), model)
        peft.set_peft_model_state_dict(model, {n: read_whole(lora.factors, n) for n in lora.factors.shapes})
    return model.double()


@pytest.fixture(scope="module")
def dense(configure):
    @cache
    def solve(kind, variant, setting):
        config = configure(kind, variant, *SETTINGS[setting])
        spec = build_run_spec(config)
        model, corpus = stock_model(config, spec), spec.train
        torch.manual_seed(config.train.seed)
        phi = spec.method.draw_instruction(model.get_input_embeddings().embedding_dim).state_dict()
        inner = [corpus[index] for index in spec.order.examples(1)]
        outer = [corpus.meta_test[index] for index in ExampleOrder(corpus.meta_test, 0, 2, None).examples(1)]
        problem = OuterProblem(model, phi, inner, outer, corpus)
        return SimpleNamespace(problem=problem, gamma=0.5 / problem.hessian_norm())

    return solve


@pytest.fixture(scope="module")
def runs(configure, dense, tmp_path_factory):
    @cache
    def on(ranks):
        configs = {
            case: configure(
                *case[:2],
                *SETTINGS[case[2]],
                "method.name=tests.methods.bilevel.watched:Watched",
                f"method.notes={tmp_path_factory.mktemp('notes') / 'notes.pt'}",
                f"method.neumann_steps={NEUMANN_STEPS}",
                f"method.neumann_gamma={dense(*case).gamma:.12f}",
                f"train.micro_batch_tokens={BUDGETS[ranks]}",
            )
            for case in CASES[ranks]
        }
        list(map(train_here, configs.values())) if ranks == 1 else train_each(configs.values(), ranks)
        return configs

    return on


def relative_error(ours, right):
    return float((ours.double() - right).norm() / right.norm())


@pytest.mark.parametrize(("ranks", "case"), [(r, case) for r in CASES for case in CASES[r]], ids=str)
def test_the_sharded_outer_step_equals_dense_double_backward(runs, dense, ranks, case):
    config, problem, gamma = runs(ranks)[case], dense(*case).problem, dense(*case).gamma
    folder, seen = open_run(config.output), torch.load(config.method.settings["notes"])
    [metrics] = map(json.loads, folder.metrics.read_text().splitlines())
    assert metrics["outer_loss"] == pytest.approx(problem.outer_loss.item(), rel=1e-5)
    assert relative_error(torch.cat(seen["v"]), problem.v) < 1e-4
    assert relative_error(torch.cat(seen["Hv"]), problem.times_hessian(problem.v)) < 1e-4

    def flat(parts):
        return torch.cat([part.flatten() for part in parts])

    expected = flat(problem.hypergradient(NEUMANN_STEPS, gamma).values())
    without_hessian = flat(problem.hypergradient(NEUMANN_STEPS, 0).values())
    assert relative_error(without_hessian, expected) > 1e-2, "or this test could not see the Hessian"
    assert metrics["hypergrad_norm"] == pytest.approx(float(expected.norm()), rel=1e-4)
    state = Checkpoint.open(folder.checkpoint(1)).extras()
    clipped = flat(state[f"method/adam/{index}/exp_avg"] for index in range(len(problem.phi))) / 0.1
    assert relative_error(clipped, expected / max(1, float(expected.norm()))) < 1e-4

    assert seen["untouched"], "the model's weights, gradients and moments"
    assert seen["most_gathered"] <= 2, "layers whose weights are whole at once"
    for other in seen["phi"][1:]:
        torch.testing.assert_close(other, seen["phi"][0], rtol=0, atol=0)
