"""Diffusion models and cmlm: bounds against their definitions, greedy flags, early stops and refusals."""

import itertools
import json
import statistics

import numpy as np
import pytest
import torch

import dstrain
from dstrain.data.example import Example
from dstrain.errors import UserError
from dstrain.inference.harness.encoding import MarkedEncoding
from dstrain.inference.harness.queries import Query
from dstrain.inference.model import Model
from dstrain.methods.masked.method import Beam
from tests import tiny, tiny_lms
from tests.inference.harness.samples import ALL, as_lm, ask, flat
from tests.loading import untrained
from tests.methods.diffusion.plain import Plain

CANVAS, BLOCKS = ("qwen2", "name: diffusion"), ("qwen2", "name: diffusion, block_size: 2")
LENGTH_HEAD, CMLM = ("xlm-roberta", "name: diffusion"), ("xlm-roberta", "name: cmlm")
ENCODER_CANVAS, ENCODER_BLOCKS = (
    ("bert", "name: diffusion, canvas: 4"),
    ("bert", "name: diffusion, block_size: 2"),
)
ENCODER_CHAT = ("bert", "name: diffusion, canvas: 4, chat_template: tulu")
MODELS = [CANVAS, BLOCKS, LENGTH_HEAD, CMLM, ENCODER_CANVAS, ENCODER_BLOCKS, ENCODER_CHAT]


@pytest.fixture(scope="module")
def load(make_config, lm, masked_model):
    def model(kind, method):
        folder = masked_model(kind) if kind in tiny.MASKED_TYPES else lm(kind)
        config = make_config("unused", f"model.name={folder}", f"method={{{method}}}", "data.max_length=24")
        return Model(*untrained(config))

    return model


def mean_over_orders(log_p, ids, places, mask):
    """The ELBO by its definition: the chain rule's log-probability, averaged over all orders."""

    def chain(order):
        for done, place in enumerate(order):
            yield float(log_p(np.where(np.isin(range(len(ids)), order[done:]), mask, ids))[place, ids[place]])

    return statistics.fmean(sum(chain(order)) for order in itertools.permutations(places))


@pytest.mark.parametrize(
    ("model", "text", "end"),
    [
        (CANVAS, "<s>rot blau red blue dog", 0),
        (ENCODER_CHAT, "<s>rot blau red blue dog", 0),
        (ENCODER_CANVAS, "<s>rot blau</s>red blue dog</s>", 1),
        (LENGTH_HEAD, "<s>rot blau</s>red blue dog</s>", 1),
    ],
)
@torch.no_grad()
def test_a_likelihood_is_the_elbo(load, model, text, end):
    model = load(*model)
    plain, ids = (
        Plain.like(model.method),
        model.method.architecture.tokenizer.stock(text, add_special_tokens=False),
    )
    ids = ids.input_ids
    exact = mean_over_orders(plain.log_p, ids, range(len(ids) - 3 - end, len(ids) - end), plain.mask)
    [(bound, _)] = ask(as_lm(model, draws=4000), "loglikelihood", [("rot blau", " red blue dog")])
    assert bound == pytest.approx(exact, abs=0.02)


@torch.no_grad()
def test_cmlm_scores_by_the_elbo_of_its_target(load):
    model = load(*CMLM)
    [tokens] = model.method.layout([Example("rot blau", "red blue dog")])
    canvas = model.method.read(model.network, [tokens]).canvas([Beam(0, 3)])

    def log_p(ids):
        states = canvas.states(torch.tensor(ids).long())
        return model.network.through_head(states, torch.nn.functional.linear).log_softmax(1)

    exact = mean_over_orders(log_p, tokens.ids[-4:-1], range(3), canvas.mask_id)
    [(bound, _)] = ask(as_lm(model, draws=4000), "loglikelihood", [("rot blau", " red blue dog")])
    assert bound == pytest.approx(exact, abs=0.02)


def test_blocks_of_one_are_the_causal_model(load, lm):
    ours = as_lm(load("phi3", "name: diffusion, block_size: 1, mask_token: <|im_end|>"), max_length=13)
    causal, long = as_lm(dstrain.load(lm("phi3")), max_length=12), "Hund und Katze " * 9
    for kind, requests in (
        ("loglikelihood", [("rot", " red dog"), ("", "red"), (long, "cat")]),
        ("loglikelihood_rolling", [(long,), ("",), ("rot",)]),
        ("generate_until", [(context, {"max_gen_toks": 4, "until": ["e"]}) for context in ("rot", long)]),
    ):
        assert flat(ask(ours, kind, requests)) == pytest.approx(flat(ask(causal, kind, requests)), abs=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_draws_belong_to_the_row(load, model):
    model, pairs = (
        load(*model),
        [("rot blau", " red blue dog and cat"), ("Hund", " dog or one two mouse")] * 2,
    )

    def bounds(pairs, rows, **options):
        return [bound for bound, _ in ask(as_lm(model, draws=2, **options), "loglikelihood", pairs, rows)]

    first = bounds(pairs, rows=[0, 1, 0, 2])
    assert first[0] == pytest.approx(first[2]) and first[1] != pytest.approx(first[3])
    assert bounds(pairs[::-1], [2, 0, 1, 0], batch_tokens=1) == pytest.approx(first[::-1])
    assert bounds(pairs, [0, 1, 0, 2], decoding={"seed": 1}) != pytest.approx(first)


@pytest.mark.parametrize("model", MODELS)
def test_greedy_is_what_decoding_writes_at_that_length(load, model):
    model, words = load(*model), [" red", " dog", " cat"]
    tokenizer, head = model.method.architecture.tokenizer, model.network.model.get_output_embeddings()
    ids = flat(tokenizer.encode(words))
    head.bias = torch.nn.Parameter(torch.zeros(len(head.weight)).index_fill(0, torch.tensor(ids), 100.0))
    [text] = ask(as_lm(model, decoding={"length": 2}), "generate_until", [("Hund und", {})])
    choices = [first + second for first in words for second in words]
    flags = [
        flag for _, flag in ask(as_lm(model, draws=1), "loglikelihood", [("Hund und", c) for c in choices])
    ]
    assert [choice.strip() for choice in itertools.compress(choices, flags)] == [text.strip()]


def test_a_stop_string_ends_the_sampler(load):
    model, passes = load(*BLOCKS), []
    [text] = ask(as_lm(model), "generate_until", [("rot", {"max_gen_toks": 40})])
    stop = next(letter for letter in text[1:] if letter.isascii())
    with model.network.model.base_model.register_forward_hook(lambda *_: passes.append(1)):
        [cut] = ask(as_lm(model), "generate_until", [("rot", {"max_gen_toks": 40, "until": [stop]})])
    assert cut == text.partition(stop)[0] and len(passes) < 20 < len(text)


def test_a_prompt_ends_with_what_the_model_was_trained_to_be_given(tmp_path):
    folder = tiny_lms.save_lm(tmp_path, "qwen3")
    config = json.loads((folder / "config.json").read_text())
    config["diffusion"] = {"objective": "canvas", "mask_token_id": 5, "canvas": 4, "prefills_reply": True}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(
        "{% for turn in messages %}{{ raise_exception('no') if turn.role == 'system' }}{{ turn.role }}:"
        "{{ '[]' if turn.role == 'assistant' }}{{ turn.content }}</s>{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    lm, turns = as_lm(dstrain.load(folder)), [{"role": "user", "content": "rot"}]
    assert lm.apply_chat_template(turns) == "user:rot</s>assistant:[]"
    begun = [{"role": "system", "content": "blau"}, *turns, {"role": "assistant", "content": "re"}]
    assert lm.apply_chat_template(begun, add_generation_prompt=False) == "user:rot</s>assistant:[]re"


def test_guidance_changes_choices_and_not_perplexity(load):
    plain, guided = (as_lm(load(*CANVAS), draws=2, decoding={"guidance": scale}) for scale in (0, 1))
    pairs, texts = [("rot", " red dog")], [("rot oder blau",)]
    assert ask(plain, "loglikelihood", pairs) != ask(guided, "loglikelihood", pairs)
    assert ask(plain, "loglikelihood_rolling", texts) == ask(guided, "loglikelihood_rolling", texts)


def test_an_encoder_scores_each_token_of_a_long_text_once(load):
    layout, text = load(*LENGTH_HEAD).method.layout, "Hund und Katze oder Maus " * 3
    windows = MarkedEncoding(layout, length=9).windows(Query(text), 9)
    assert flat([own.ids[own.answer].tolist() for own in windows]) == layout.tokenizer.encode([text])[0]
    assert {(len(own) <= 9, own.ids[0], own.ids[-1]) for own in windows} == {(True, 0, 2)}


@pytest.mark.parametrize("model", [CANVAS, BLOCKS, LENGTH_HEAD, ENCODER_BLOCKS])
def test_whole_tasks_say_that_they_give_bounds(load, model, tasks, messages):
    scores = dstrain.lm_eval(load(*model), ALL, include_path=tasks, draws=2, limit=2, decoding={"steps": 4})
    assert scores["text"]["bits_per_byte"] > 0 and 0 <= scores["choice"]["acc"] <= 1
    assert "exact_match" in scores["translate"]
    assert "lower bounds, here from 2 draws" in messages()


@pytest.mark.parametrize(
    ("model", "task", "options", "message"),
    [
        (CMLM, "text", {}, "The task text scores whole texts"),
        (("bert", "name: diffusion, length_weight: 0"), "translate", {}, "no length head"),
        (LENGTH_HEAD, "translate", {"decoding": {"gold_length": True}}, "does not tell the gold length"),
        (CANVAS, "translate", {"decoding": {"gold_length": True}}, "does not tell the gold length"),
        (LENGTH_HEAD, "choice", {"max_length": 9}, "Leave --max-length out"),
        (LENGTH_HEAD, "choice", {"apply_chat_template": True}, "has no chat template"),
        (CANVAS, "choice", {"decoding": {"beams": 2}}, "no decoding option 'beams'"),
    ],
)
def test_what_has_no_meaning_is_refused(load, tasks, model, task, options, message):
    with pytest.raises(UserError, match=message):
        dstrain.lm_eval(load(*model), task, include_path=tasks, **options)
