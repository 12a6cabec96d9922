"""The sampler of canvas and block models, against a plain loop."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dstrain
from dstrain.data.example import Example
from dstrain.methods.base import Request
from dstrain.methods.diffusion.method import Diffusion
from dstrain.methods.diffusion.sampling.sample import Sample, plan_blocks
from dstrain.methods.diffusion.sampling.writing import most_typical
from dstrain.models.hf.model_types import MODEL_TYPES
from tests import tiny, tiny_lms
from tests.methods.diffusion.identities import ROWS
from tests.methods.diffusion.plain import Plain


def plainly(model, new, **options):
    method, info = model.method, model.method.architecture.diffusion
    tokenizer, plain = method.architecture.tokenizer, Plain.like(method)
    banned = sorted(set(tokenizer.stock.all_special_ids) - set(info.end_token_ids) | {info.mask_token_id})
    banned += sorted(tokenizer.special_ids - set(info.end_token_ids))
    prompts = [tokens.ids.tolist() for tokens in method.layout.prompts(ROWS)]
    return [tokenizer.decode(plain.write(ids, new, banned, info.end_token_ids, **options)) for ids in prompts]


def steps_of(model, rows=ROWS[:1], batch_tokens=4096, **options):
    request = Request(rows, range(len(rows)), model.method.decoding(options), batch_tokens, keep_steps=True)
    return [generation.steps for generation in model.answer(request)]


def passes_of(model, work):
    """The ids that each pass reads, end to end."""
    read, table = [], model.network.model.get_input_embeddings()
    with table.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].flatten().tolist())):
        work()
    return read


def favouring(model, token, by):
    """Give the model's head a bias towards one token."""
    head = model.network.model.get_output_embeddings()
    head.bias = torch.nn.Parameter(by * (torch.arange(len(head.weight)) == token).float())
    return model


@pytest.mark.parametrize("kind", [*tiny_lms.CAUSAL, *tiny.MASKED_TYPES])
def test_every_type_writes_as_a_plain_loop_does(diffusion, kind):
    for settings in ["canvas: 4", "block_size: 3"][: 1 + MODEL_TYPES[kind].replaceable_attention]:
        model = diffusion(kind, settings)
        assert model.generate(ROWS, max_new_tokens=7) == plainly(model, 7), settings


@pytest.mark.parametrize("rank", ["confidence", "margin", "entropy"])
@pytest.mark.parametrize("guidance", [0.0, 1.5])
def test_rankings_quotas_and_guidance_follow_their_rules(diffusion, rank, guidance):
    options = {"max_new_tokens": 12, "remasking": rank, "guidance": guidance}
    full, blocks = diffusion("qwen3"), diffusion("qwen3", "block_size: 4, shift: false")
    expected = plainly(full, 12, size=6, quota=2, rank=rank, guidance=guidance)
    assert full.generate(ROWS, block_size=6, steps=6, **options) == expected
    assert blocks.generate(ROWS, **options) == plainly(blocks, 12, rank=rank, guidance=guidance)


def test_blocks_of_one_write_the_causal_models_text(diffusion, lm):
    model, causal = diffusion("mistral", "block_size: 1"), dstrain.load(lm("mistral"))
    assert model.generate(ROWS, max_new_tokens=12) == causal.generate(ROWS, max_new_tokens=12)


@given(
    st.lists(st.booleans(), min_size=1, max_size=40).filter(any),
    st.integers(1, 9),
    st.integers(1, 50),
    st.booleans(),
)
def test_blocks_cover_the_masks_and_take_the_steps_asked_for(flags, size, steps, on_grid):
    masked = np.array(flags)
    sample = Sample(np.zeros(len(flags)), masked, plan_blocks(masked, size, steps, on_grid), key=0, copy=0)
    count, revealed = len(sample.blocks), []
    while sample.blocks:
        masks, before = sample.masks, sample.masked.sum()
        assert len(masks) <= size and (not on_grid or masks[0] // size == masks[-1] // size)
        sample.reveal(np.ones(len(masks)), np.zeros(len(masks)), np.zeros(len(masks), dtype=bool))
        revealed.append(before - sample.masked.sum())
    assert sample.ids.tolist() == flags and min(revealed) > 0
    assert len(revealed) == min(max(steps, count), masked.sum())


def test_the_first_steps_take_the_remainder(diffusion):
    [steps] = steps_of(diffusion("llama"), length=8, steps=3)
    assert [text.count("▒") for text in steps] == [5, 2, 0]


def test_a_cache_runs_only_what_it_must(diffusion):
    def lengths(model, **options):
        return list(map(len, passes_of(model, lambda: model.generate("eins zwei", length=6, **options))))

    full, blocks = diffusion("llama", "shift: false"), diffusion("llama", "block_size: 2")
    assert len(full.method.layout.prompts(ROWS[:1])[0]) == 4
    assert lengths(full, block_size=2, kv_cache="prefix") == [10, 6, 10, 4, 10, 2]
    assert lengths(full, block_size=2, kv_cache="dual") == [10, 2, 10, 2, 10, 2]
    assert lengths(blocks) == [6, 3, 4, 3, 4, 3]  # the shift reads one state before the block


@pytest.mark.parametrize("settings", ["canvas: 4", "block_size: 3"])
def test_a_finished_row_leaves_the_batch(diffusion, settings):
    model = favouring(diffusion("llama", settings), token=2, by=4.0)
    rows, options = (
        [*ROWS, *ROWS],
        {"max_new_tokens": 12, "temperature": 1.0, "block_size": 3, "guidance": 0.3},
    )
    together, alone = (passes_of(model, lambda b=b: steps_of(model, rows, b, **options)) for b in (4096, 1))
    steps = steps_of(model, rows, **options)
    assert steps == steps_of(model, rows, 1, **options) and len(set(map(len, steps))) > 2
    assert sum(map(len, together)) == sum(map(len, alone)) and len(together) == max(map(len, steps))


def test_the_remedies_for_early_end_tokens(diffusion):
    model = favouring(diffusion("llama"), token=2, by=9.0)
    assert model.generate("eins", max_new_tokens=6) == ""
    [steps] = steps_of(model, max_new_tokens=6, end_tokens="banned")
    assert len(steps) == 6 and steps[-1] == model.generate(ROWS[:1], length=6)[0] != ""

    model, mask = favouring(model, token=2, by=5.5), model.method.architecture.diffusion.mask_token_id
    for remedy, expected in (("ranked", True), ("last", False)):
        options = {"max_new_tokens": 12, "temperature": 1.0, "end_tokens": remedy}
        passes = passes_of(model, lambda options=options: model.generate("eins zwei", **options))
        assert passes[0].count(mask) == 12
        assert (len(passes) == 1 or 2 in passes[1]) == expected, "whether an end token came first"


@pytest.mark.parametrize("token", [0, 1, 3, -1])
def test_no_other_special_token_is_written(diffusion, token):
    model = diffusion("llama")
    token %= model.method.architecture.config.vocab_size  # the last is the mask
    expected = model.generate(ROWS, max_new_tokens=4)
    assert favouring(model, token, by=50.0).generate(ROWS, max_new_tokens=4) == expected


def test_samples_follow_the_models_distribution_and_its_cuts(diffusion):
    model = favouring(diffusion("llama"), token=40, by=5.0)
    [prompt], text = (
        model.method.layout.prompts([Example("eins")]),
        model.method.layout.tokenizer.decode([40]),
    )
    logits = Plain.like(model.method).log_p([*prompt.ids, model.method.architecture.diffusion.mask_token_id])[
        -1
    ]
    logits = (logits.detach() + 5.0 * (torch.arange(len(logits)) == 40))[6:-1]
    texts = model.generate(["eins"] * 600, length=1, temperature=0.8)
    assert texts.count(text) / 600 == pytest.approx((logits / 0.8).softmax(0)[40 - 6].item(), abs=0.06)
    assert texts != model.generate(["eins"] * 600, length=1, temperature=0.8, seed=1)
    for cut in ({"top_k": 1}, {"top_p": 0.01}):
        assert set(model.generate(["eins"] * 20, length=1, temperature=1.0, **cut)) == {text}


def test_mbr_keeps_the_most_typical_of_independent_samples(diffusion, monkeypatch):
    model, seen = diffusion("llama"), []
    monkeypatch.setattr(
        "dstrain.methods.diffusion.sampling.writing.most_typical",
        lambda ids: seen.append(ids) or most_typical(ids),
    )
    options = {"length": 6, "temperature": 1.0, "top_k": 3}
    texts, first = model.generate(ROWS, mbr=5, **options), model.generate(ROWS, **options)
    decode = model.method.layout.tokenizer.decode
    assert texts == [decode(samples[most_typical(samples)]) for samples in seen[:3]] != first
    assert first == [decode(samples[0]) for samples in seen[:3]]
    assert most_typical([[9, 9, 9, 9], [1, 2, 3, 4], [1, 2, 3, 5], [6, 2, 3, 4]]) == 1


class RightToLeft(Diffusion):
    def rank_proposals(self, proposals, decoding):
        return proposals.positions


@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", ""), ("xlm-roberta", "decoding: {schedule: linear}")]
)
def test_a_plug_in_ranks_the_proposals(diffusion, kind, settings):
    model = diffusion(kind, f"name: '{__name__}:RightToLeft', {settings}")
    [steps] = steps_of(model, length=4, steps=4)
    assert [len(text) - len(text.lstrip("▒")) for text in steps] == [3, 2, 1, 0]


@pytest.mark.parametrize(("kind", "settings"), [("llama", "block_size: 2"), ("xlm-roberta", "")])
def test_steps_are_reported_as_they_happen(diffusion, kind, settings):
    model, shown = diffusion(kind, settings), []
    decoding = model.method.decoding({"length": 4, "steps": 4})
    request = Request(ROWS, [0, 1, 2], decoding, 16, True, lambda *step: shown.append(step))
    expected = [(index, text) for index, answer in enumerate(model.answer(request)) for text in answer.steps]
    assert sorted(shown, key=lambda step: step[0]) == expected


@pytest.mark.parametrize(("kind", "settings"), [("llama", ""), ("bert", ""), ("esm", "canvas: 1")])
@torch.no_grad()
def test_a_gap_is_filled_from_both_sides(diffusion, kind, settings):
    model = diffusion(kind, settings)
    tokenizer, plain = model.method.architecture.tokenizer, Plain.like(model.method)
    before, after = tokenizer.encode(["Hund und", " Katze"])
    ids = [0, *before, plain.mask, *after, *[2] * (kind != "llama")]
    log_p = plain.log_p(ids)[1 + len(before)].index_fill(
        0, torch.tensor(sorted(tokenizer.special_ids)), -torch.inf
    )
    text = model.infill(["Hund und", 1, " Katze"])
    assert text.removeprefix("Hund und").removesuffix(" Katze").strip() == tokenizer.decode(
        [int(log_p.argmax())]
    )
    assert model.infill([("Hund und", " Katze"), ("rot", "")], length=1) == [text, model.infill(["rot", 1])]


def test_a_block_model_continues_a_prefix_but_sees_no_suffix(diffusion):
    model = diffusion("llama", "block_size: 2")
    assert model.infill(["eins", 3]).startswith("eins")
    with pytest.raises(dstrain.UserError, match="cannot see the text after a gap"):
        model.infill(["eins", 3, " zwei"])


def test_a_long_prompt_gives_way_and_keeps_half_the_positions(diffusion):
    model, prompt = diffusion("gpt2", "block_size: 7"), "eins " * 300 + "zwei"
    mask = model.method.architecture.diffusion.mask_token_id
    for options, room in (
        ({"max_new_tokens": 10}, 10),
        ({"max_new_tokens": 999}, 80),
        ({"length": 100}, 100),
    ):
        run = {"threshold": 0, "kv_cache": "none", "end_tokens": "banned", **options}
        read = passes_of(model, lambda run=run: model.generate(prompt, **run))
        assert len(read[-1]) == 160 and len(list(itertools.takewhile(mask.__ne__, read[0]))) == 160 - room
