"""Packed causal types against plain transformers, without the engine."""

from functools import cache

import numpy as np
import pytest
import torch

from dstrain.data.batches import MicroBatch
from dstrain.data.example import Example
from dstrain.errors import UserError
from dstrain.inference.model import Model
from dstrain.models.attention import packed
from dstrain.models.hf.model_types import types_in
from dstrain.models.routing import weighted_sum
from tests import plain_types, tiny, tiny_lms
from tests.loading import untrained
from tests.methods.diffusion.plain import Plain, step_loss
from tests.tiny_types import save_tiny

ROWS = [Example(**row) for row in tiny.make_rows(3, longest=4)]
LONG = [*ROWS[:2], Example(" ".join(["rot blau"] * 20), " ".join(["red blue"] * 18))]
OTHERS = [name for name in types_in("causal") if name not in tiny_lms.CAUSAL]
BLOCKS = "name: diffusion, block_size: 8, mask_token: 5"
ATTENTIONS = ["deepseek_v3", "gpt_oss", "mimo_v2_flash"]
"""Narrow values, sinks, and both."""


@pytest.fixture(scope="module")
def load(make_config, tmp_path_factory):
    """A type's method, its unsharded network and the stock model."""
    saved = cache(lambda kind: save_tiny(tmp_path_factory.mktemp(kind), kind))

    def make(kind, method="name: sft", device="cpu", dtype=torch.float32, **settings):
        folder = save_tiny(tmp_path_factory.mktemp(kind), kind, **settings) if settings else saved(kind)
        config = make_config("unused", f"model.name={folder}", f"method={{{method}}}")
        return *untrained(config, device, dtype), plain_types.load_stock(folder, "causal")

    return make


def assert_same_training(method, network, stock, rows, tolerance=1e-4):
    """The summed loss, the router's loss, and the gradient of both."""
    examples = method.layout(rows)
    with network.requires_grad_().routing.recording() as passes:
        loss = method.loss(network, MicroBatch(examples, list(range(len(rows))), seed=0, step=1))["tokens"]
    weight = bool(plain_types.router_weight(stock))
    balance = weight * weighted_sum(passes, [1] * len(rows), network.device)
    each = [plain_types.example_losses(stock, example, None) for example in examples]
    expected, expected_balance = (torch.as_tensor(sum(part)) for part in zip(*each, strict=True))
    assert network.routing.has_loss == weight
    assert [loss.item(), balance.item()] == pytest.approx(
        [expected.item(), expected_balance.item()], rel=tolerance
    )
    (loss + balance).backward()
    (expected + expected_balance).backward()
    gradients = {name: own.grad for name, own in stock.named_parameters() if own.grad is not None}
    largest = max(float(gradient.abs().max()) for gradient in gradients.values())
    for name, gradient in gradients.items():
        ours = network.model.get_parameter(name).grad.float().cpu()
        torch.testing.assert_close(ours, gradient, rtol=0, atol=tolerance * largest, msg=name)


def assert_same_denoising(method, network, stock, tolerance=1e-4):
    info = method.architecture.diffusion
    examples = [method.layout.finish(tokens, 64) for tokens in method.layout(ROWS[:2])]
    with torch.no_grad():
        total = method.loss(network, MicroBatch(examples, [0, 1], 0, 1, step_size=2))["tokens"]
        expected = step_loss(Plain(stock, info.mask_token_id, info.shift, info.block_size), examples, 0, 1)
    loss = total / method.terms(examples)["tokens"].divisor
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)


@pytest.mark.parametrize("kind", OTHERS)
def test_packing_leaves_a_type_alone_as_a_causal_and_as_a_diffusion_model(load, kind, monkeypatch):
    method, network, stock = load(kind)
    calls, attend = [], packed.attend
    monkeypatch.setattr(packed, "attend", lambda *states, **rest: calls.append(1) or attend(*states, **rest))
    assert_same_training(method, network, stock, ROWS)
    assert network.packs and len(calls) >= 2
    method, network, _ = load(kind, BLOCKS)
    assert_same_denoising(method, network, stock)


@pytest.mark.parametrize("kind", ["mixtral", *ATTENTIONS])
def test_long_examples_too(load, kind):
    assert_same_training(*load(kind), LONG)


@pytest.mark.parametrize("kind", ATTENTIONS)
def test_generation_with_a_cache_writes_what_a_plain_loop_does(load, kind):
    method, network, stock = load(kind)
    [prompt] = method.layout.prompts(ROWS[:1])
    written = stock.generate(torch.tensor(prompt.ids).long()[None], max_new_tokens=6, do_sample=False)
    expected = method.layout.tokenizer.decode(written[0, len(prompt) :].tolist())
    assert Model(method, network).generate(ROWS, max_new_tokens=6)[0] == expected

    model = Model(*load(kind, "name: diffusion, block_size: 3, mask_token: 5")[:2])
    cached, plain = (model.generate(ROWS, max_new_tokens=6, kv_cache=kind) for kind in ("block", "none"))
    assert cached == plain


@pytest.mark.parametrize("kind", ["phi3", "stablelm"])
def test_a_short_example_keeps_its_rotary_frequencies_beside_a_long_one(load, kind):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 48}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "partial_rotary_factor": 1.0}
    method, network, stock = load(kind, rope_parameters=rope, original_max_position_embeddings=48)
    assert [len(example) > 48 for example in method.layout(LONG)] == [False, False, True]
    assert network.packs == (kind == "phi3")
    assert_same_training(method, network, stock, LONG)


def test_a_window_that_only_the_mask_knows_of_takes_the_plain_path(load):
    method, network, stock = load("phimoe", sliding_window=6)
    assert not network.packs
    assert_same_training(method, network, stock, ROWS)
    with pytest.raises(UserError, match="sliding window is only in its attention mask"):
        load("phimoe", "name: diffusion", sliding_window=6)


@pytest.mark.parametrize("kind", ["deepseek_v3", "ernie4_5_moe"])
def test_a_routers_bias_is_not_rounded_to_bf16(load, kind):
    _, network, stock = load(kind, dtype=torch.bfloat16)
    biases = {name: bias for name, bias in stock.state_dict().items() if "correction_bias" in name}
    assert biases
    for name, bias in biases.items():
        ours = network.model.get_buffer(name)
        assert ours.dtype == torch.float32 and np.array_equal(ours, bias)


@pytest.mark.parametrize("kind", ["ergo", "xglm"], ids=["an fp32 norm", "sinusoidal positions"])
def test_what_stays_in_fp32_does_not_stop_a_bf16_model(load, kind):
    method, network, stock = load(kind, dtype=torch.bfloat16)
    examples = method.layout(ROWS)
    expected = sum(plain_types.example_losses(stock, example, None)[0] for example in examples)
    loss = method.loss(network, MicroBatch(examples, [0, 1, 2], seed=0, step=1))["tokens"]
    assert loss.item() == pytest.approx(expected.item(), rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mixtral", *ATTENTIONS])
def test_the_same_holds_on_a_gpu(load, kind):
    assert_same_training(*load(kind, device="cuda"), LONG, tolerance=2e-3)
    # With every expert chosen, rounding cannot change a choice.
    half = {"device": "cuda", "dtype": torch.bfloat16, "num_experts_per_tok": 4}
    assert_same_training(*load(kind, **half), LONG, tolerance=0.1)
    assert_same_denoising(*load(kind, BLOCKS, **half), tolerance=0.05)
