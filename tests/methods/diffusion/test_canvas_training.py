"""Canvas and block models train as plain PyTorch does, whatever the ranks, micro-batches or resumes."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dstrain import UserError
from dstrain.config.loading import load_config
from dstrain.data.batches import MicroBatch
from dstrain.data.example import Example
from dstrain.data.tokens import Role, Tokens
from dstrain.methods.diffusion.method import Diffusion
from dstrain.methods.diffusion.noise import Noise, draw_views
from dstrain.methods.diffusion.passes import Doubled
from dstrain.methods.diffusion.settings import DiffusionSettings
from dstrain.models.attention.packing import Packing
from dstrain.models.hf.model_types import MODEL_TYPES
from dstrain.training.spec import build_run_spec
from tests import tiny, tiny_lms
from tests.launching import train_each, train_here
from tests.methods.diffusion.identities import ROWS, AllMasked
from tests.methods.diffusion.plain import Plain, step_loss
from tests.reference import assert_run_matches, logged, train_plainly

CPU = torch.device("cpu")
BLOCKS = "block_size: 4, canvas: 6, chat_template: chatml, decoding: {max_new_tokens: 5}"
CASES = {
    "blocks and a canvas": ("llama", BLOCKS, []),
    "in small micro-batches": ("llama", BLOCKS, ["train.micro_batch_tokens=150"]),
    "an example at a time": ("llama", BLOCKS, ["train.micro_batch_tokens=1"]),
    "annealed": (
        "gemma2",
        "canvas: 4, anneal_steps: 4, decoding: {max_new_tokens: 5}",
        ["train.gradient_checkpointing=true", "train.micro_batch_tokens=60"],
    ),
    "an encoder in blocks": ("xlm-roberta", "block_size: 3, decoding: {max_new_tokens: 5}", []),
}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Nine conversations of one to three exchanges, 18 in all, and a document."""
    rows = iter(tiny.make_rows(18, longest=3))
    conversations = [[next(rows) for _ in range(1 + number % 3)] for number in range(9)]
    roles = {"prompt": "user", "response": "assistant"}
    turns = [
        [{"role": roles[key], "content": text} for row in own for key, text in row.items()]
        for own in conversations
    ]
    rows = [*({"messages": own} for own in turns), {"text": "Hund und Katze oder Maus"}]
    return tiny.write_rows(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows)


@pytest.fixture(scope="module")
def configs(diffusion_config, chats, tmp_path_factory):
    folder = tmp_path_factory.mktemp("canvas")
    common = ["train.eps=1e-4", "train.batch_size=6", f"data.train={chats}", f"data.valid={chats}"]
    return {
        case: diffusion_config(
            kind, method, *common, "validation.samples=1", *more, output=folder / str(number)
        )
        for number, (case, (kind, method, more)) in enumerate(CASES.items())
    }


@pytest.fixture(scope="module")
def reference(configs):
    @cache
    def trace(case):
        spec, train = build_run_spec(configs[case]), configs[case].train
        plain, anneal = Plain.like(spec.method), spec.method.settings.anneal_steps
        names = spec.meta_model().weights.shapes
        parameters = {name: plain.model.get_parameter(name.removeprefix("model.")) for name in names}
        rates = [train.lr * share for share in (1, 1, 2 / 3, 1 / 3)]
        return train_plainly(
            parameters, lambda step: step_loss(plain, spec.step_source(step), 0, step, anneal), rates, train
        )

    return trace


@pytest.fixture(scope="module", params=[1, 2, 3], ids="on_{}_ranks".format)
def runs(request, configs):
    ranks = request.param
    placed = [load_config(config, [f"output={config.output}-on-{ranks}"]) for config in configs.values()]
    outcomes = map(train_here, placed) if ranks == 1 else train_each(placed, ranks)
    return {case: outcome.output for case, outcome in zip(CASES, outcomes, strict=True)}


@pytest.mark.parametrize("case", CASES)
def test_a_run_equals_the_reference(case, runs, reference):
    assert len(logged(runs[case], "loss")) == 4  # the last step has one example, so other ranks run on filler
    assert_run_matches(runs[case], reference(case))


def test_a_run_resumes_across_ranks_and_micro_batch_sizes(configs, reference):
    config = configs["blocks and a canvas"]
    for step, ranks, tokens in ((1, 3, 100), (2, 2, 4096)):
        train_each(
            [load_config(config, [f"train.stop_after={step}", f"train.micro_batch_tokens={tokens}"])], ranks
        )
    train_here(config, "train.micro_batch_tokens=1")
    assert_run_matches(config.output, reference("blocks and a canvas"))


@pytest.mark.parametrize("kind", [*tiny_lms.CAUSAL, *tiny.MASKED_TYPES])
@torch.no_grad()
def test_every_type_gives_the_plain_loss(diffusion, kind):
    for settings in ["canvas: 4", "block_size: 3"][: 1 + MODEL_TYPES[kind].replaceable_attention]:
        model = diffusion(kind, settings)
        method, plain = model.method, Plain.like(model.method)
        examples = [method.layout.finish(tokens, 64) for tokens in method.layout(ROWS)]
        total = method.loss(model.network, MicroBatch(examples, [0, 1, 2], 0, 1, step_size=3))["tokens"]
        loss = total / method.terms(examples)["tokens"].divisor
        assert loss.item() == pytest.approx(step_loss(plain, examples, 0, 1).item(), rel=1e-5), settings


def test_each_turn_is_scored_once_and_padded(configs, chats):
    spec = build_run_spec(configs["blocks and a canvas"])
    stock = spec.method.architecture.tokenizer.stock
    examples = [spec.train[index] for index in range(len(spec.train))]
    scored = [stock.decode(tokens.ids[tokens.answer]).replace("</s>", "") for tokens in examples]
    responses = [row["response"] + "<|im_end|>" for row in tiny.make_rows(18, longest=3)]
    assert scored == [*responses, "Hund und Katze oder Maus"]
    for tokens in examples:
        written = tokens.count(Role.RESPONSE) + 1
        assert len(tokens) % 4 == 0 and 0 <= tokens.answer.sum() - (written + -written % 6) < 4
        assert set(tokens.ids[tokens.roles == Role.PADDING]) <= {stock.eos_token_id}


def test_padding_stops_at_max_length(diffusion):
    layout = diffusion("llama").method.layout
    [tokens] = layout([Example("eins", "one")])
    assert (layout.finish(tokens, 160).answer.sum(), len(layout.finish(tokens, 20))) == (64, 20)


def example(prompt, response):
    return Tokens.join(([5] * prompt, Role.PROMPT), ([6] * response, Role.RESPONSE))


@given(st.integers(1, 40), st.integers(1, 10**6))
def test_a_step_has_one_time_in_each_stratum(count, step):
    settings = DiffusionSettings(weighting="1/t", stratified=True, block_size=2)
    batches = [MicroBatch([example(2, 4)], [slot], 3, step, step_size=count) for slot in range(count)]
    times = np.array([1 / draw_views(batch, settings, CPU).noise.weight.numpy() for batch in batches])
    for block in (np.sort(times, axis=0).T - 0.001) / 0.999 * count:
        assert np.abs(block - 0.5 - np.arange(count)).max() <= 0.5001


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 9))
def test_the_cost_of_blocks_is_that_of_the_doubled_pass(prompt, response, size):
    method = Diffusion.__new__(Diffusion)
    method.settings, tokens = DiffusionSettings(block_size=size), example(prompt, response)
    block = np.arange(len(tokens)) // size
    clean, noisy = block[block < block[-1]], block[block >= prompt // size]
    doubled = Doubled(Packing([len(tokens)], CPU), tokens.answer, size)
    assert method.cost(tokens) == len(doubled.positions) == len(clean) + len(noisy)
    pairs = (clean[:, None] >= clean).sum() + (noisy[:, None] > clean).sum() + (noisy[:, None] == noisy).sum()
    assert method.attended_pairs(tokens) == pairs


class Weighted(AllMasked):
    def token_weights(self, example):
        return example.answer * np.where(example.roles == Role.END, 3.0, 0.5)


class Doubly(Diffusion):
    def token_weights(self, example):
        return 2.0 * example.answer


class WithPrompt(Diffusion):
    def token_weights(self, example):
        return np.ones(len(example))


class MasksThePrompt(Diffusion):
    def draw_noise(self, batch):
        [tokens] = batch.examples
        third = np.arange(len(tokens)) == 2
        return Noise(np.where(third, self.architecture.diffusion.mask_token_id, tokens.ids), 2.0 * third)


def summed_loss(model, examples):
    batch = MicroBatch(examples, list(range(len(examples))), 0, 1)
    return model.method.loss(model.network, batch)["tokens"].item()


@pytest.mark.parametrize(
    ("kind", "settings"), [("xlm-roberta", ""), ("llama", ""), ("llama", "block_size: 2")]
)
@torch.no_grad()
def test_a_plug_ins_weights_and_noise_reach_the_loss(diffusion, kind, settings):
    stock, doubly, weighted = (
        diffusion(kind, f"name: '{__name__}:{name}', {settings}")
        for name in ("Diffusion", "Doubly", "Weighted")
    )
    examples, plain = stock.method.layout(ROWS), Plain.like(stock.method)
    assert summed_loss(doubly, examples) == pytest.approx(2 * summed_loss(stock, examples))
    expected = sum(plain.loss(tokens.ids, weighted.method.token_weights(tokens)) for tokens in examples)
    assert summed_loss(weighted, examples) == pytest.approx(expected.item(), rel=1e-5)


@torch.no_grad()
def test_a_prompt_with_weights_is_trained_but_for_its_first_token(diffusion):
    model = diffusion(
        "llama", f"name: '{__name__}:WithPrompt', block_size: 2, weighting: constant, timesteps: 1"
    )
    [tokens] = model.method.layout(ROWS[1:2])
    weights = (np.arange(len(tokens)) > 0) / (len(tokens) - 1)
    expected = Plain.like(model.method).loss(tokens.ids, weights).item()
    assert summed_loss(model, [tokens]) == pytest.approx(expected, rel=1e-5)


@torch.no_grad()
def test_a_plug_ins_noise_gets_a_noisy_copy_of_any_block(diffusion):
    model = diffusion("llama", f"name: '{__name__}:MasksThePrompt', block_size: 2")
    [tokens] = model.method.layout(ROWS[1:2])
    expected = Plain.like(model.method).loss(tokens.ids, 2.0 * (np.arange(len(tokens)) == 2)).item()
    assert summed_loss(model, [tokens]) == pytest.approx(expected, rel=1e-5)


def test_a_run_that_trained_only_last_turns_stops_and_says_so(make_config, chats, tmp_path, monkeypatch):
    config = make_config(tmp_path / "run", f"data.train={chats}", "train.steps=2")
    with monkeypatch.context() as patch:
        patch.setattr("dstrain.methods.masked.layout.MaskedLayout.splits_turns", False)
        train_here(config, "train.stop_after=1", f"data.cache_dir={tmp_path}")
    with pytest.raises(UserError, match=r"10 examples.* -> 19 examples.* 9 added: an earlier assistant turn"):
        train_here(config)
    assert train_here(config, accept_changes=True).model
