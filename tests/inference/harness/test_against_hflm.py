"""Causal and seq2seq models give what the harness's own `hf` model does."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.evaluator import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import dstrain
from dstrain.errors import UserError
from dstrain.inference.harness.backend import Stops
from dstrain.inference.harness.results import scores_in
from dstrain.methods.sft.cached_decoding import complete_from_cache
from dstrain.methods.sft.decoding import complete
from dstrain.methods.sft.settings import Decoding
from dstrain.methods.sft.templates import NAMED
from dstrain.models.attention.prefixes import SharedPrefixes
from tests import tiny, tiny_lms
from tests.inference.harness.samples import ALL, as_lm, ask, flat, responses

LONG = "Hund und Katze oder Maus " * 6
CONTEXTS = ["eins zwei:", "eins zwei drei: ", "rot\n", "", "<s>blau </s> gelb", LONG]
CHOICES = [" one", " one two", " dog and cat", " ?"]
KINDS = ["qwen2", "gemma2", "gpt2", "bloom", "flan", "bart"]  # windows, soft caps, and the plain path


def reference(folder, **options):
    stock = tiny_lms.load_stock(folder)
    stock.tie_weights = mock.Mock()  # the harness calls it, which would overwrite Flan-T5's own head
    stock.generation_config.forced_eos_token_id = None
    return HFLM(stock, tokenizer=str(folder), **{"batch_size": 1} | options)


@pytest.fixture(scope="module", params=KINDS)
def both(request, lm):
    folder = lm(request.param)
    return as_lm(dstrain.load(folder), max_length=20, batch_tokens=40), reference(folder, max_length=20)


def test_likelihoods(both):
    pairs = [(context, choice) for context in CONTEXTS for choice in CHOICES] + [("", "<s> one")]
    rows = [CONTEXTS.index(context) for context, _ in pairs]
    ours, theirs = (flat(ask(one, "loglikelihood", pairs, rows)) for one in both)
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_only_the_likeliest_token_is_greedy(lm):
    folder = lm("flan")
    pairs = [("Hund und", f" {word}") for word in (*tiny.WORDS, *tiny.WORDS.values(), *tiny.UNUSED_WORDS)]
    model, harness = dstrain.load(folder), reference(folder, batch_size=90)
    stock, tokenizer = harness.model, harness.tokenizer
    words = tokenizer([word for _, word in pairs], add_special_tokens=False, return_tensors="pt").input_ids
    for head in (stock.lm_head, model.network.model.lm_head):  # so that it is a word
        head.weight.data[np.setdiff1d(range(len(tokenizer)), words)] = 0
    pairs += [(context, word + other) for context, word in pairs for other in (word, " dog")]
    theirs = [flag for _, flag in ask(harness, "loglikelihood", pairs)]
    assert sum(theirs[: len(words)]) == 1
    assert [flag for _, flag in ask(as_lm(model), "loglikelihood", pairs)] == theirs


def test_rolling_likelihoods(both):
    texts = [("Hund",), (LONG,), ("",), ("<s>rot oder blau",)]
    ours, theirs = (ask(one, "loglikelihood_rolling", texts) for one in both)
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_generation(both):
    asked = [{"until": ["e", "r"], "max_gen_toks": 8}, {"max_gen_toks": 5, "num_beams": 2}]
    requests = [(context, options) for options in asked for context in CONTEXTS]
    if both[1].backend == "seq2seq":  # the harness lets those write as many more tokens as the prompt has
        limited = [(context, own | {"max_length": own["max_gen_toks"] + 1}) for context, own in requests]
    else:
        limited = requests
    ours = ask(both[0], "generate_until", requests)
    assert any(ours) and ours == ask(both[1], "generate_until", limited)


def test_a_tokenizer_without_bos(tmp_path):
    folder = tiny_lms.save_lm(tmp_path, "qwen3")
    tiny_lms.make_byte_tokenizer(bos=False).save_pretrained(folder)
    pairs, ours, theirs = (
        [(context, " one") for context in CONTEXTS],
        as_lm(dstrain.load(folder)),
        reference(folder),
    )
    for kind, requests in (("loglikelihood", pairs), ("loglikelihood_rolling", [(LONG * 6,)])):
        assert flat(ask(ours, kind, requests)) == pytest.approx(flat(ask(theirs, kind, requests)), rel=1e-5)
    assert ask(ours, "loglikelihood", [("\n", "two")]) == ask(ours, "loglikelihood", [("", "\ntwo")])


@pytest.mark.parametrize(
    "options",
    [
        {"num_fewshot": 2, "limit": 0.7, "system_instruction": "rot"},
        {"num_fewshot": 1, "limit": 3, "apply_chat_template": True, "system_instruction": "rot"},
        {"num_fewshot": 1, "limit": 2, "apply_chat_template": True, "fewshot_as_multiturn": False},
    ],
)
def test_whole_tasks(options, tasks, tmp_path):
    folder, output = tiny_lms.save_lm(tmp_path / "model", "qwen3"), tmp_path / "results.json"
    (folder / "chat_template.jinja").write_text("{{ bos_token }}" + NAMED["chatml"])
    scores = dstrain.lm_eval(folder, ALL, include_path=tasks, output=output, log_samples=True, **options)
    manager = TaskManager(include_path=tasks, include_defaults=False)
    slow = {"add_env_info": mock.Mock(), "get_git_commit_hash": mock.Mock()}
    with (
        mock.patch.multiple("lm_eval.evaluator", **slow),
        mock.patch.dict("os.environ", DISABLE_MULTIPROC="1"),
    ):
        theirs = reference(folder)
        theirs.get_model_info = dict  # it would ask the Hub
        results = simple_evaluate(model=theirs, tasks=ALL.split(","), task_manager=manager, **options)
    assert responses(json.loads(output.read_text())) == pytest.approx(responses(results), abs=1e-4)
    assert scores == {name: pytest.approx(own, rel=1e-4) for name, own in scores_in(results).items()}
    assert scores["choice"].keys() == {"acc", "acc_stderr", "acc_norm", "acc_norm_stderr"}


def tokens_read(model, kind, requests):
    """The tokens in each pass that the requests take, and their responses."""
    passes = []
    with model.network.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: passes.append(inputs[0].numel())
    ):
        return passes, ask(as_lm(model), kind, requests)


def test_a_shared_context_is_read_once(lm):
    model = dstrain.load(lm("qwen2"))
    context = len(model.method.architecture.tokenizer.stock.encode(LONG.strip()))
    pairs = [(LONG.strip(), f" {word} dog") for word in ("red", "blue", "cat")]
    assert sum(tokens_read(model, "loglikelihood", pairs)[0]) <= context + 3 * 2
    prompts = [("".join(pair), {"max_gen_toks": 1}) for pair in pairs]
    assert sum(tokens_read(model, "generate_until", prompts)[0]) <= context + 3 * 3


@pytest.mark.parametrize("kind", ["qwen2", "bloom"])
def test_a_stop_string_ends_decoding(lm, kind):
    model = dstrain.load(lm(kind))
    passes, [text] = tokens_read(model, "generate_until", [("rot", {"max_gen_toks": 30})])
    stop = next(letter for letter in text[1:] if letter.isascii())
    fewer, [cut] = tokens_read(model, "generate_until", [("rot", {"max_gen_toks": 30, "until": [stop]})])
    assert cut == text.partition(stop)[0] and len(fewer) < 15 < len(passes)


def test_a_stop_string_may_be_a_special_token_but_no_part_of_one(lm):
    tokenizer = dstrain.load(lm()).method.architecture.tokenizer
    ids = tokenizer.stock.encode("rot<|im_end|>")
    found = [Stops(tokenizer, (string,)).found_at_end(ids) for string in ("<|im_end|>", "end", "rot")]
    assert found == [True, False, True]


@pytest.mark.parametrize("kind", tiny_lms.CAUSAL)
@torch.no_grad()
def test_the_cache_writes_what_transformers_does(lm, kind):
    network, generator = dstrain.load(lm(kind)).network, np.random.default_rng(0)
    prompts = [np.append([0, 7, 8, 9], generator.integers(6, 99, size)) for size in (0, 1, 9, 4, 4)]
    decoding = Decoding(max_new_tokens=7, temperature=0.8, top_k=20, top_p=0.9, seed=3)

    def has_ended(ids):
        return ids[-1] % 5 == 0

    arguments = network, prompts, range(5), decoding, [2]
    assert complete_from_cache(*arguments, has_ended, batch_tokens=3) == complete(*arguments, None, has_ended)


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=5), min_size=1, max_size=6))
def test_a_shared_token_has_the_same_past(sequences):
    shared = SharedPrefixes([np.array(ids) for ids in sorted(sequences)], torch.device("cpu"))
    pasts = [tuple(ids[: end + 1]) for ids in sorted(sequences) for end in range(len(ids))]
    read, past_of = np.concatenate(shared.spans), dict(zip(shared.places, pasts, strict=True))
    assert [past_of[place] for place in shared.places] == pasts
    assert [(read[place], shared.positions[place] + 1) for place in shared.places] == [
        (past[-1], len(past)) for past in pasts
    ]
    assert len(read) == len(set(pasts)) + len(sequences) - len(set(map(tuple, sequences)))


def test_repeats_are_other_samples_and_batching_changes_none(lm):
    model, requests = dstrain.load(lm("qwen2")), [("rot", {"do_sample": True, "max_gen_toks": 4})] * 3
    texts = ask(as_lm(model), "generate_until", requests, rows=[0, 0, 1])
    assert len(set(texts)) == 3
    assert ask(as_lm(model, batch_tokens=1), "generate_until", requests[:2], rows=[1, 0]) == texts[::-2]
    assert ask(as_lm(model, decoding={"seed": 1}), "generate_until", requests, rows=[0, 0, 1]) != texts


def test_what_does_not_fit(lm):
    ours = as_lm(dstrain.load(lm()), max_length=8)
    for kind, request, message in (
        ("loglikelihood", ("rot", ""), "task, doc_id 0: a continuation has no token"),
        ("loglikelihood", ("rot", LONG), "the model can score 8"),
        ("loglikelihood", ("rot", 3), "where it should give texts"),
        ("generate_until", ("rot", {}), "256 new tokens, which leave the model no room"),
    ):
        with pytest.raises(UserError, match=message):
            ask(ours, kind, [request])
    with mock.patch("dstrain.evaluation.truncation.log") as log:
        ask(ours, "loglikelihood", [("rot", " red"), (LONG, " red")])
    assert "1 had the prompt cut. The first is task, doc_id 1." in log.warning.call_args[0][0]


def test_likelihoods_that_are_not_finite_name_the_row(lm):
    model = dstrain.load(lm("qwen2"))
    [[token]] = model.method.architecture.tokenizer.encode(["?"])
    model.network.model.get_input_embeddings().weight.data[token] = torch.nan
    with pytest.raises(UserError, match="for task, doc_id 1 are not finite"):
        ask(as_lm(model), "loglikelihood", [("rot", " red"), ("?", " red")])
