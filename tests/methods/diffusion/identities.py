"""Eight identities of diffusion LMs, as checks that run on a sharded network, on any ranks and device."""

import itertools
import math
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from dstrain.config.loading import load_config
from dstrain.data.batches import MicroBatch
from dstrain.data.example import Example
from dstrain.data.tokens import Role, Tokens
from dstrain.methods.base import Request
from dstrain.methods.diffusion.elbo import ElboEstimator, draw_weights
from dstrain.methods.diffusion.method import Diffusion
from dstrain.methods.diffusion.noise import Noise
from dstrain.methods.diffusion.passes import NoisedTokens, denoising_pass
from dstrain.models.masked import pack
from dstrain.training.dry_run import dry_loop
from dstrain.training.spec import build_run_spec
from tests import tiny, tiny_lms
from tests.methods.diffusion.plain import Plain, load_stock

ROWS = [Example("eins zwei", "one two"), Example("Hund und Katze", "dog and cat or"), Example("rot", "red")]
SPECIAL = "mask_token: <|endoftext|>"
"""A token that the tiny causal models have, so that their vocabulary stays as it is."""
close = partial(pytest.approx, rel=1e-4)


def save_inputs(folder):
    """Write the models and the data that the checks use."""
    tiny_lms.save_lm(folder / "causal", "qwen2")  # with grouped heads, and a window in one layer
    tiny_lms.save_lm(folder / "one-layer", "llama", num_hidden_layers=1)
    tiny.save_masked_model(folder / "esm", "esm")
    uniform = load_stock(tiny_lms.save_lm(folder / "uniform", "llama", tie_word_embeddings=False))
    uniform.lm_head.weight.data.zero_()
    uniform.save_pretrained(folder / "uniform")
    tiny.write_rows(folder / "rows.jsonl", [{"prompt": "eins", "response": "one"}])
    return str(folder)


class AllMasked(Diffusion):
    """t is always 1."""

    def draw_noise(self, batch):
        tokens = Tokens(
            *(np.concatenate([getattr(e, part) for e in batch.examples]) for part in ("ids", "roles"))
        )
        mask = self.architecture.diffusion.mask_token_id
        return Noise(np.where(tokens.answer, mask, tokens.ids), tokens.answer.astype(float))


class Sharded:
    """A method and its network under ZeRO-3."""

    def __init__(self, ranks, folder, model, method, *more):
        values = {
            "output": "unused",
            "model": {"name": str(Path(folder, model)), "dropout": 0.0},
            "data": {"train": str(Path(folder, "rows.jsonl"))},
            "train": {"precision": "fp32"},
            "deepspeed": str(Path(__file__).parents[2] / "engine/nothing_gathered.json"),
        }
        name = "" if "name:" in method else "name: diffusion, "
        spec = build_run_spec(load_config(values, [f"method={{{name}{method}}}", *more]))
        self.module = dry_loop(spec, spec.meta_model(), ranks, 1).train_module
        self.method, self.network = spec.method, self.module.network.eval()

    def run(self, work, *arguments):
        with torch.no_grad():
            return self.module.engine.forward(partial(work, *arguments))

    def loss(self, examples, micro_batch_tokens=4096):
        config = self.module.config.model_copy(update={"micro_batch_tokens": micro_batch_tokens})
        return replace(self.module, config=config).eval_losses(examples)["loss"]

    def weights(self, examples):
        """Each example's loss weights in `loss`."""
        batches = (MicroBatch([e], [slot], 0, 0, step_size=len(examples)) for slot, e in enumerate(examples))
        return [self.method.draw_noise(batch).weights for batch in batches]

    def generate(self, rows=ROWS, batch_tokens=4096, **options):
        request = Request(
            rows, range(len(rows)), self.method.decoding(options), batch_tokens, keep_steps=True
        )
        return self.run(self.method.generate, self.network, request)

    def elbos(self, rows, draws):
        request = Request(rows, range(len(rows)), self.method.decoding({}), draws=draws)
        return self.run(self.method.elbos, self.network, request)


def per_token(sums, examples):
    return float(sum(sums) / sum(example.answer.sum() for example in examples))


@torch.no_grad()
def blocks_of_one_are_a_causal_model(make):
    subject = make("causal", f"name: '{__name__}:AllMasked', block_size: 1, {SPECIAL}")
    examples, stock = subject.method.layout(ROWS), load_stock(subject.method.architecture.folder)
    assert subject.loss(examples) == close(tiny_lms.stock_loss(stock, examples).item())
    [elbo] = subject.elbos(ROWS[1:2], draws=8)
    assert (-elbo.total / elbo.tokens, elbo.variance) == (
        close(tiny_lms.stock_loss(stock, examples[1:2]).item()),
        0,
    )

    for shift in (True, False):
        subject = make("causal", f"block_size: 1, shift: {shift}, {SPECIAL}")
        mask, terms = subject.method.architecture.diffusion.mask_token_id, []
        for example, weights in zip(examples, subject.weights(examples), strict=True):
            for place in np.flatnonzero(weights):
                read = torch.tensor([[*example.ids[:place], *([] if shift else [mask])]])
                terms.append(-weights[place] * stock(read).logits[0, -1].log_softmax(0)[example.ids[place]])
        assert terms and subject.loss(examples) == close(per_token(terms, examples))


@torch.no_grad()
def the_doubled_pass_is_a_pass_for_each_block(make):
    whole, full = make("causal", "block_size: 64"), make("causal", "canvas: 1")
    examples = full.method.layout(ROWS)
    assert whole.loss(examples) == close(full.loss(examples))
    for settings in ("block_size: 2", "block_size: 3, shift: false"):
        subject = make("causal", settings)
        sums = map(Plain.like(subject.method).loss, [e.ids for e in examples], subject.weights(examples))
        assert subject.loss(examples) == close(per_token(sums, examples))


def no_block_reads_its_own_clean_copy(make):
    subject = make("causal", "block_size: 3")

    def states(clean):
        ids, packing = pack([clean], subject.network.device)
        scored = torch.arange(1, 12, device=ids.device)
        tokens = NoisedTokens(ids, torch.full_like(ids, 5), packing, np.arange(12) > 0, scored)
        return subject.network.encode_together(denoising_pass(tokens, True, 3))[0].cpu()

    clean = np.arange(20, 32)
    before, after = (subject.run(states, ids) for ids in (clean, np.where(clean == 24, 99, clean)))
    changed = (before - after).abs().amax(1) > 1e-6
    assert changed.tolist()[:8] == [False] * 5 + [True] * 3  # positions 1 to 5, and the next block


@torch.no_grad()
def the_elbo_is_the_mean_over_orders(make):
    row = Example("eins zwei", " two three")
    for settings in ("canvas: 1", "block_size: 2"):
        subject = make("causal", settings)
        [tokens], plain = subject.method.layout([row]), Plain.like(subject.method)
        [elbo], places = subject.elbos([row], draws=32768), np.flatnonzero(tokens.answer)
        assert elbo.tokens == len(places) == 3
        assert abs(elbo.total - plain.elbo(tokens)) < 4 * math.sqrt(elbo.variance) < 0.02

    plain, chains = Plain(plain.model, plain.mask, shift=True), []
    for order in itertools.permutations(places):
        masked = (
            np.where(np.isin(np.arange(len(tokens)), order[i:]), plain.mask, tokens.ids) for i in range(3)
        )
        chains.append(
            sum(plain.log_p(ids)[place, tokens.ids[place]] for ids, place in zip(masked, order, strict=True))
        )
    assert plain.elbo(tokens) == close(float(sum(chains) / 6))

    small = make("causal", "canvas: 1", "model.trim_vocab=true")
    pairs = itertools.product(small.network.vocabulary.kept.tolist(), repeat=2)
    responses = [[Tokens.join(([0], Role.FRAME), (pair, Role.RESPONSE))] for pair in pairs]
    estimator = ElboEstimator(small.network, small.method.architecture.diffusion, 1024, 0, 4096)
    assert (
        0.9
        < sum(math.exp(elbo.total) for elbo in small.run(estimator, responses, range(len(responses))))
        <= 1
    )


def uniform_logits_give_n_log_v_on_every_draw(make):
    for settings in ("canvas: 8", "block_size: 3"):
        subject = make("uniform", settings)
        log_v = math.log(subject.method.architecture.config.vocab_size)
        counts = [int(tokens.answer.sum()) for tokens in subject.method.layout(ROWS)]
        for elbo, count in zip(subject.elbos(ROWS, draws=2), counts, strict=True):
            assert elbo == (close(-count * log_v), count, pytest.approx(0, abs=1e-8))
    assert draw_weights(np.arange(11) // 4, 64, seed=1, key=2).sum(1) == close([11] * 64)


def caches_change_nothing_where_they_are_exact(make):
    sampled = {"max_new_tokens": 6, "temperature": 1.0}
    blocks = make("causal", "block_size: 3")
    assert blocks.generate(kv_cache="block", **sampled) == blocks.generate(kv_cache="none", **sampled)
    for subject, steps in (
        (make("causal", "canvas: 4"), 3),
        (make("one-layer", "canvas: 4, shift: false"), 6),
    ):
        texts = [
            subject.generate(kv_cache=c, block_size=2, steps=steps, **sampled)
            for c in ("none", "prefix", "dual")
        ]
        assert texts[0] == texts[1] == texts[2]


def thresholds_set_the_pace_and_infilling_keeps_what_is_given(make):
    subject = make("causal", "canvas: 4")
    for threshold, left in ((1.1, [2, 1, 3, 2, 1, 0]), (0, [3, 0])):
        [text] = subject.generate(ROWS[:1], length=6, block_size=3, threshold=threshold)
        assert [step.count("▒") for step in text.steps] == left

    parts, read = ["eins zwei", 2, " Hund", 1], []
    decoding = subject.method.infill_decoding([parts], {})
    table = subject.network.model.get_input_embeddings()
    with table.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].tolist())):
        [text] = subject.run(subject.method.infill, subject.network, [parts], decoding, 4096)
    mask, encode = subject.method.architecture.diffusion.mask_token_id, subject.method.layout.tokenizer.encode
    given = [0, *encode(["eins zwei"])[0], mask, mask, *encode([" Hund"])[0], mask]
    assert read[0] == given and [ids.count(mask) for ids in read] == [3, 2, 1]
    assert all(kept in (mask, token) for ids in read for kept, token in zip(given, ids, strict=True))
    assert text.startswith("eins zwei") and " Hund" in text


@torch.no_grad()
def packing_and_batching_change_nothing(make):
    for model, settings in (("causal", "block_size: 3, canvas: 4"), ("esm", "canvas: 4")):
        subject = make(model, settings)
        examples = [subject.method.layout.finish(tokens, 64) for tokens in subject.method.layout(ROWS)]
        plain = Plain.like(subject.method)
        expected = per_token(map(plain.loss, [e.ids for e in examples], subject.weights(examples)), examples)
        assert [subject.loss(examples, budget) for budget in (1, 4096)] == close([expected] * 2)
        sampled = {"max_new_tokens": 4, "temperature": 1.0, "remasking": "random"}
        assert subject.generate(batch_tokens=1, **sampled) == subject.generate(**sampled)


CHECKS = [
    blocks_of_one_are_a_causal_model,
    the_doubled_pass_is_a_pass_for_each_block,
    no_block_reads_its_own_clean_copy,
    the_elbo_is_the_mean_over_orders,
    uniform_logits_give_n_log_v_on_every_draw,
    caches_change_nothing_where_they_are_exact,
    thresholds_set_the_pace_and_infilling_keeps_what_is_given,
    packing_and_batching_change_nothing,
]


def check_all(ranks, folder):
    """Return each check's failure, or None. Every rank gets the same values, so all fail alike."""
    ranks.connect()
    failures, subjects = {}, []

    def make(*arguments):
        with torch.enable_grad():
            subjects.append(Sharded(ranks, folder, *arguments))
        return subjects[-1]

    for check in CHECKS:
        try:
            failures[check.__name__] = check(make)
        except AssertionError:
            failures[check.__name__] = traceback.format_exc()
        while subjects:
            subjects.pop().module.engine.close()
    return failures
