"""The packed loss against plain transformers, without the engine."""

import numpy as np
import pytest
import torch

from dstrain.data.batches import MicroBatch
from dstrain.data.example import Example, Message
from dstrain.errors import UserError
from dstrain.methods.sft.neftune import add_noise
from dstrain.models.attention.packing import Packing
from dstrain.models.autoregressive import Frozen
from dstrain.models.hf.warning import warn_once
from tests import tiny
from tests.tiny_lms import CAUSAL, SEQ2SEQ, load_stock, stock_logits, stock_loss

SHORT = [Example(**row) for row in tiny.make_rows(6)]
LONG = [*SHORT[:2], Example(" ".join(["rot blau"] * 20), " ".join(["red blue"] * 18))]


def mean_loss(method, network, examples):
    sums = method.loss(network, MicroBatch(examples, list(range(len(examples))), seed=0, step=1))
    return sum(term.weight * sums[name] / term.divisor for name, term in method.terms(examples).items())


def assert_same_loss_and_gradients(loss, network, expected, stock, tolerance=2e-5):
    loss.backward()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    largest = max(float(parameter.grad.abs().max()) for parameter in stock.parameters())
    for name, parameter in stock.named_parameters():
        ours = network.model.get_parameter(name).grad.float().cpu()
        torch.testing.assert_close(ours, parameter.grad, rtol=0, atol=tolerance * largest, msg=name)


@pytest.mark.parametrize("rows", [SHORT, LONG], ids=["in rows", "one by one"])
@pytest.mark.parametrize("kind", [*CAUSAL, "bloom", *SEQ2SEQ])
def test_loss_and_gradients_equal_those_of_unpacked_examples(sft, lm, kind, rows):
    prompt_weight = 0.0 if kind in SEQ2SEQ else 0.3
    method, network = sft(kind, prompt_weight=prompt_weight)
    examples, stock = method.layout(rows), load_stock(lm(kind))
    assert network.packs == (kind not in ("bloom", "bart"))
    expected = stock_loss(stock, examples, prompt_weight)
    assert_same_loss_and_gradients(mean_loss(method, network, examples), network, expected, stock)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 8e-2)])
@pytest.mark.parametrize("kind", ["qwen3", "mistral", "gemma2", "t5", "bloom"])
def test_the_same_holds_on_a_gpu(sft, lm, kind, dtype, tolerance):
    method, network = sft(kind, "cuda", dtype)
    examples, stock = method.layout(LONG), load_stock(lm(kind))
    loss = mean_loss(method, network, examples)
    assert_same_loss_and_gradients(loss, network, stock_loss(stock, examples), stock, tolerance)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "t5", "bart"])
def test_editing_one_example_leaves_its_neighbours_alone(sft, kind):
    method, network = sft(kind)
    edited = [SHORT[0], Example("Maus oder Hund", "mouse or dog"), *SHORT[2:]]
    before, after = (method.log_likelihoods(network, rows, 4096) for rows in (SHORT, edited))
    assert before.pop(1) != after.pop(1)
    np.testing.assert_allclose(before, after, rtol=1e-6)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "t5"])
def test_nothing_is_quadratic_in_the_packed_tokens(sft, kind):
    method, network = sft(kind)
    examples = method.layout(SHORT * 100)
    with torch.profiler.profile(record_shapes=True) as profile:
        mean_loss(method, network, examples).backward()
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert max(sum(np.ravel(shape) > 2000) for shape in shapes) == 1


def test_the_plain_path_says_so_once(sft, caplog):
    warn_once.cache_clear()
    sft("llama")
    assert "plain path" not in caplog.text
    sft("bloom")
    sft("bloom")
    assert caplog.text.count("takes the plain path") == 1


@pytest.mark.parametrize("kind", ["llama", "gemma2", "bloom", "t5", "bart"])
def test_log_likelihoods_score_the_last_response_and_its_end(sft, lm, kind):
    method, network = sft(kind)
    history = (Message("user", "Hund"), Message("assistant", "dog"))
    rows = [Example("rot blau", "red blue", history), Example("Maus", "mouse"), Example("Maus", "")]
    results = method.log_likelihoods(network, rows, batch_tokens=20)
    assert [count for _, count in results] == [3, 2, 1]
    for (total, count), example in zip(results, method.layout(rows), strict=True):
        logits, targets = stock_logits(load_stock(lm(kind)), example)
        log_p = logits.log_softmax(1)[torch.arange(len(targets)), torch.tensor(targets.ids)]
        assert total == pytest.approx(log_p[-count:].sum().item(), rel=1e-5)


def test_scoring_cuts_a_prompt_to_the_models_positions_but_never_a_response(sft):
    method, network = sft("gpt2")
    long = " ".join(["rot"] * 300)
    assert method.log_likelihoods(network, [Example(long, "red")], 4096)[0][1] == 2
    with pytest.raises(UserError, match="line 3: the response is longer"):
        method.log_likelihoods(network, [Example("rot", long, origin="line 3")], 4096)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi", "bloom", "t5"])
def test_the_kl_penalty_spans_the_whole_vocabulary(sft, lm, kind):
    method, network = sft(kind, kl_weight=0.7)
    network.reference = Frozen(sft(kind)[1])
    stock, base = load_stock(lm(kind)), load_stock(lm(kind))
    with torch.no_grad():
        for name, parameter in stock.named_parameters():
            network.model.get_parameter(name).copy_(parameter.add_(0.1 * torch.randn_like(parameter)))
    examples = method.layout(SHORT)
    expected = stock_loss(stock, examples, kl_weight=0.7, base=base)
    assert expected > stock_loss(stock, examples) + 1e-3
    assert_same_loss_and_gradients(mean_loss(method, network, examples), network, expected, stock)


def test_kl_and_its_gradient_vanish_at_the_base_model(sft, lm):
    method, network = sft(kl_weight=5.0)
    network.reference = Frozen(sft()[1])
    examples, stock = method.layout(SHORT), load_stock(lm())
    loss = mean_loss(method, network, examples)
    assert_same_loss_and_gradients(loss, network, stock_loss(stock, examples), stock)


def noise(lengths, slots, step=1, width=33):
    batch, packing = MicroBatch([], slots, seed=0, step=step), Packing(lengths, torch.device("cpu"))
    return add_noise(5.0, batch, torch.zeros(sum(lengths), width), packing, 0).split(lengths)


def test_neftune_is_uniform_within_the_bound_of_the_examples_own_length():
    for part in noise([400, 100], [0, 1]):
        unit = part / (5 / part.numel() ** 0.5)
        assert 0.99 < unit.abs().max() <= 1
        assert unit.mean().item() == pytest.approx(0, abs=0.03)
        assert unit.var().item() == pytest.approx(1 / 3, abs=0.02)


def test_neftune_depends_on_step_and_example_but_not_on_packing():
    [alone] = noise([7], [3])
    assert torch.equal(noise([20, 7], [0, 3])[1], alone)
    assert not torch.equal(noise([7], [4])[0], alone)
    assert not torch.equal(noise([7], [3], step=2)[0], alone)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "t5"])
def test_neftune_acts_in_training_only_and_alike_on_both_paths(sft, kind):
    method, network = sft(kind, neftune_alpha=5.0)
    examples = method.layout(SHORT)
    quiet = mean_loss(sft(kind)[0], network, examples).item()
    assert mean_loss(method, network.eval(), examples).item() == quiet
    noisy = mean_loss(method, network.train(), examples).item()
    assert noisy != pytest.approx(quiet, rel=1e-4)
    network.packs = False
    assert mean_loss(method, network, examples).item() == pytest.approx(noisy, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"prompt_weight": 0.5}, "never predicts it"), ({"chat_template": "tulu"}, "for causal models")],
)
def test_seq2seq_models_refuse_causal_settings(sft, settings, reason):
    with pytest.raises(UserError, match=reason):
        sft("t5", **settings)
