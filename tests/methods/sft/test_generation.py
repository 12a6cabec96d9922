from collections import Counter
from unittest import mock

import pytest
import torch

from dstrain.data.example import Example
from dstrain.errors import UserError
from dstrain.methods.base import Request
from dstrain.methods.sft.decoding import complete
from tests import tiny
from tests.tiny_lms import load_stock

ROWS = [Example(row["prompt"]) for row in tiny.make_rows(5)]


@torch.no_grad()
def answers(method, network, rows=ROWS, keys=None, batch_tokens=4096, **options):
    decoding = method.decoding({"max_new_tokens": 6, **options})
    request = Request(rows, keys or range(len(rows)), decoding, batch_tokens)
    return [generation.text for generation in method.generate(network, request)]


@torch.no_grad()
def amplified(model):
    """A tiny model's layers are so weak that it would give all prompts one answer, often an empty one."""
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for parameter in set(model.parameters()) - tables:
        if parameter.dim() > 1:
            parameter *= 3
    return model


def test_a_model_whose_logits_padding_changes_gets_one_prompt_at_a_time(sft, monkeypatch):
    method, network = sft("bloom")
    monkeypatch.setattr(network, "batches", False)
    with mock.patch("dstrain.methods.sft.method.complete", wraps=complete) as completing:
        answers(method, network)
    assert [len(call.args[1]) for call in completing.call_args_list] == [1] * len(ROWS)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt", "gemma2", "bloom", "t5", "flan", "bart"])
def test_a_batch_gives_what_transformers_gives_one_prompt_at_a_time(sft, lm, kind, beams):
    method, network = sft(kind)
    stock, expected = amplified(load_stock(lm(kind))), []
    for prompt in method.layout.prompts(ROWS):
        ids = torch.tensor(prompt.ids).long()[None]
        [written] = stock.generate(ids, max_new_tokens=6, num_beams=beams, forced_eos_token_id=None)
        start = 1 if stock.config.is_encoder_decoder else len(prompt)
        expected.append(method.layout.tokenizer.decode(written[start:].tolist()))
    assert len(set(expected)) > 2, "or this test could not see the prompts"
    assert answers(method, amplified(network), beams=beams) == expected


@pytest.mark.parametrize("kind", ["llama", "flan"])
def test_samples_depend_on_seed_and_key_but_not_on_batching(sft, kind):
    method, network = sft(kind)
    together = answers(method, network, temperature=2.0)
    assert answers(method, network, temperature=2.0, batch_tokens=1) == together
    assert answers(method, network, ROWS[3:], keys=[3, 4], temperature=2.0) == together[3:]
    assert answers(method, network, temperature=2.0, seed=1) != together
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}):
        assert answers(method, network, temperature=2.0, **narrow) == answers(method, network)


def test_samples_follow_the_models_distribution(sft, lm):
    method, network = sft()
    prompt = method.layout.prompts(ROWS)[0].ids
    decoding = method.decoding({"max_new_tokens": 1, "temperature": 0.3, "top_k": 3})
    drawn = Counter(ids[0] for ids in complete(network, [prompt] * 1000, range(1000), decoding, [1], None))
    top = load_stock(lm())(torch.tensor(prompt).long()[None]).logits[0, -1].topk(3)
    expected = dict(zip(top.indices.tolist(), (top.values / 0.3).softmax(0).tolist(), strict=True))
    assert {token: count / 1000 for token, count in drawn.items()} == pytest.approx(expected, abs=0.05)


def test_long_prompts_and_responses_stay_within_the_models_positions(sft):
    method, network = sft("gpt2")
    rows = [Example(" ".join(["rot"] * 300)), Example("blau")]
    together = answers(method, network, rows, max_new_tokens=1000)
    assert together == [answers(method, network, [row], max_new_tokens=1000)[0] for row in rows]


def test_beams_do_not_sample(sft):
    with pytest.raises(UserError, match="either beams or a temperature"):
        sft()[0].decoding({"beams": 2, "temperature": 1})
