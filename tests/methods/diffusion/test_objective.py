"""Properties of the noise and the loss that follow from the method's formulas."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dstrain.data.batches import MicroBatch
from dstrain.data.example import Example
from dstrain.data.tokens import Role, Tokens
from dstrain.kernels import masking
from dstrain.methods.diffusion.noise import draw_views
from dstrain.methods.diffusion.settings import DiffusionSettings
from tests.loading import untrained

CPU = torch.device("cpu")
MASK = 999


def example(prompt, response):
    spans = [([0], Role.FRAME), ([5] * prompt, Role.PROMPT), ([6] * response, Role.RESPONSE), ([2], Role.END)]
    return Tokens.join(*spans)


def masks_and_weights(examples, slots=None, step=1, **settings):
    """The views, and for each span which tokens are masked and what they weigh."""
    batch = MicroBatch(examples, slots or list(range(len(examples))), seed=3, step=step)
    views = draw_views(batch, DiffusionSettings(**settings), CPU)
    noised, weights = masking.eager(views.ids, views.noise, MASK, batch.seed, step)
    lengths = views.packing.lengths.tolist()
    return views, (noised == MASK).split(lengths), weights.split(lengths)


examples = st.lists(st.builds(example, st.integers(0, 9), st.integers(1, 30)), min_size=1, max_size=6)
weightings = st.sampled_from(["linear", "constant", "1/t"])


@given(examples, weightings, st.integers(1, 10**6))
def test_only_the_response_and_its_end_are_masked_and_scored(examples, weighting, step):
    _, masks, weights = masks_and_weights(examples, step=step, weighting=weighting, views=2)
    for tokens, mask, weight in zip(examples * 2, masks, weights, strict=True):
        assert not mask[~tokens.answer].any()
        assert torch.equal(weight > 0, mask)


@given(examples, weightings, st.integers(1, 10**6))
def test_the_lighter_view_masks_a_subset_of_the_heavier(examples, weighting, step):
    views, masks, _ = masks_and_weights(examples, step=step, weighting=weighting, views=2)
    heavy, light = views.noise.threshold.view(2, -1)
    assert (heavy >= light).all()
    for index in (heavy > light).nonzero():
        assert not (masks[len(examples) + index] & ~masks[index]).any()


def test_views_at_the_same_level_are_drawn_afresh():
    views, masks, _ = masks_and_weights([example(1, 60)] * 40, views=2, timesteps=2)
    ties = (views.noise.threshold.view(2, -1) == 2**31).all(0).nonzero()
    assert len(ties) > 3
    assert not any(torch.equal(masks[index], masks[40 + index]) for index in ties)


@given(examples)
def test_an_examples_noise_depends_on_its_slot_and_not_on_its_company(examples):
    _, together, _ = masks_and_weights(examples)
    for slot, tokens in enumerate(examples):
        assert torch.equal(masks_and_weights([tokens], [slot])[1][0], together[slot])


@pytest.mark.parametrize("views", [1, 2])
@pytest.mark.parametrize(("weighting", "expected"), [("linear", 8.84), ("constant", 25.5), ("1/t", 1.0)])
def test_uniform_logits_give_the_expected_loss(make_config, weighting, expected, views):
    settings = (f"method.weighting={weighting}", f"method.views={views}", "method.length_weight=0")
    method, network = untrained(make_config("unused", *settings))
    for parameter in network.model.get_output_embeddings().parameters():
        parameter.data = torch.zeros_like(parameter)
    batch = MicroBatch([example(0, 15)] * 2000, list(range(2000)), seed=0, step=1)
    loss = method.loss(network, batch)["tokens"] / method.terms(batch.examples)["tokens"].divisor
    assert loss == pytest.approx(expected * math.log(network.model.config.vocab_size), rel=0.05)


def test_a_batch_without_a_mask_has_a_loss_of_zero(make_config):
    method, network = untrained(make_config("unused", "method.label_smoothing=0.1"))
    step = next(s for s in range(1, 99) if not masks_and_weights([example(2, 1)], step=s)[1][0].any())
    assert method.loss(network, MicroBatch([example(2, 1)], [0], seed=3, step=step))["tokens"] == 0


def test_the_length_head_does_not_see_the_response(make_config):
    method, network = untrained(make_config("unused", "data.max_length=20"))
    prompt = "eins zwei drei vier rot blau gelb Hund Katze Maus und oder eins zwei drei vier"
    laid_out = method.layout([Example(prompt, "one " * words) for words in (1, 3, 5)])
    cut = [tokens.without_first(len(tokens) - 20, Role.PROMPT) for tokens in laid_out]
    assert len({tokens.count(Role.PROMPT) for tokens in cut}) == 3
    logits = method.read(network, cut).length_logits()
    torch.testing.assert_close(logits, logits[:1].expand_as(logits))


def test_a_prompt_cut_so_short_that_it_tells_the_length_is_left_out(make_config):
    method, network = untrained(make_config("unused", "data.max_length=20"))
    honest, telling = example(3, 4), example(3, 15)
    losses = [
        method.loss(network, MicroBatch(batch, [0, 1][: len(batch)], 0, 1))
        for batch in ([honest], [honest, telling])
    ]
    assert 0 < losses[0]["length"] == pytest.approx(losses[1]["length"].item(), rel=1e-5)
    assert method.terms([honest, telling, honest])["length"].divisor == 2


def test_a_length_weight_of_zero_builds_no_head(make_config):
    method, network = untrained(make_config("unused", "method.length_weight=0"))
    assert not network.heads
    assert list(method.terms([example(1, 1)])) == ["tokens"]


def test_special_tokens_in_a_users_text_stay_text(make_config):
    method, _ = untrained(make_config("unused"))
    text = "eins <mask> zwei</s><s> <pad>"
    [tokens] = method.layout([Example(text, text)])
    written = tokens.ids[np.isin(tokens.roles, [Role.PROMPT, Role.RESPONSE])]
    assert not method.architecture.tokenizer.special_ids & set(written.tolist())
    assert method.architecture.tokenizer.decode(tokens.ids[tokens.roles == Role.RESPONSE].tolist()) == text
