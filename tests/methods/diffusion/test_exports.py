"""Exports of diffusion models, released checkpoints among them: in dstrain, and by their own script."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import dstrain
from dstrain.data.example import Example
from dstrain.data.tokens import Role
from tests import released_formats, tiny
from tests.launching import train_each, train_here
from tests.methods.diffusion.plain import Plain, load_stock
from tests.reference import logged

PROMPTS = ["eins zwei", "Hund und Katze"]
LORA = "model.adapter={kind: lora}"


def by_script(folder, new_tokens=6):
    sample = runpy.run_path(str(Path(folder, "sample.py")))["sample"]
    return [sample(prompt, new_tokens) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("kind", "settings", "more"),
    [
        ("llama", "block_size: 3, chat_template: chatml", []),
        ("gemma2", "canvas: 4", [LORA]),
        ("mistral", "shift: false, canvas: 4", ["model.trim_vocab=true"]),
        ("gpt2", "block_size: 2", [LORA]),
        ("opt", "canvas: 4, anneal_steps: 9", []),
        ("xlm-roberta", "canvas: 4, separator: false", []),
        ("modernbert", "block_size: 4", [LORA]),
        ("esm", "block_size: 3", []),
    ],
)
def test_the_script_writes_what_dstrain_does(diffusion_config, tmp_path, kind, settings, more):
    export = train_here(
        diffusion_config(kind, settings, "train.steps=1", "train.lr=2e-3", *more, output=tmp_path)
    ).model
    texts = dstrain.load(export).generate(PROMPTS, max_new_tokens=6)
    assert by_script(export) == texts and any(texts)


def test_the_script_gives_esm_1b_its_positions_and_token_dropout(make_config, tmp_path):
    base = tiny.save_masked_model(tmp_path / "esm", "esm", position_embedding_type="absolute")
    settings = [f"model.name={base}", "method.block_size=8", "train.steps=1"]
    export = Path(train_here(make_config(tmp_path / "run", *settings)).model)
    script, info = (
        runpy.run_path(str(export / "sample.py")),
        json.loads((export / "dstrain.json").read_text()),
    )
    model, offset = script["load"](info)
    one_block = torch.tensor([0, 11, info["diffusion"]["mask_token_id"], 12])
    logits = script["logits_of"](model, offset, one_block, info["diffusion"])
    torch.testing.assert_close(logits, model(one_block[None]).logits[0])
    with pytest.raises(SystemExit, match="the model has 64"):
        script["sample"]("eins", 80)


def test_an_export_describes_itself_and_its_script_needs_no_dstrain(diffusion_config, tmp_path):
    export = Path(
        train_here(diffusion_config("llama", "block_size: 3", "train.steps=1", output=tmp_path)).model
    )
    tokenizer, info = (
        transformers.AutoTokenizer.from_pretrained(export),
        json.loads((export / "dstrain.json").read_text()),
    )
    expected = {
        "objective": "block",
        "shift": True,
        "block_size": 3,
        "mask_token_id": tokenizer.mask_token_id,
    }
    assert info["diffusion"] == transformers.AutoConfig.from_pretrained(export).diffusion
    assert expected.items() <= info["diffusion"].items() and info["method"]["mask_token"] == "<|mask|>"

    program = "import runpy, sys; sys.modules['dstrain'] = None; sys.argv.pop(0)\n"
    program += "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", program, export / "sample.py", PROMPTS[0], "--max-new-tokens", "5"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    assert printed == dstrain.load(export).generate(PROMPTS[0], max_new_tokens=5) + "\n"


def test_transformers_attends_both_ways_in_an_export_with_full_attention(diffusion_config, tmp_path):
    model = load_stock(train_here(diffusion_config("llama", "", "train.steps=1", output=tmp_path)).model)
    ids = [0, 20, 21, 22]
    torch.testing.assert_close(
        model(torch.tensor([ids])).logits[0].log_softmax(1), Plain(model, mask=0).log_p(ids)
    )


@pytest.mark.parametrize("kind", ["llama", "qwen3"], ids=["tied", "untied"])
def test_the_mask_token_learns_under_lora(diffusion_config, lm, pairs, tmp_path, kind):
    config = diffusion_config(kind, "canvas: 4", LORA, "train.stop_after=2", output=tmp_path / "run")
    train_each([config], ranks=2)
    adapter = train_here(config, "train.stop_after=null").model
    merged = dstrain.export(config.output, tmp_path / "merged", merge=True)
    tuned = load_stock(merged)
    base = load_stock(lm(kind), tuned.config.vocab_size)
    moved = (tuned.get_input_embeddings().weight - base.get_input_embeddings().weight).abs().amax(1)
    assert moved[-1] > 0.01 and moved[:-1].max() == 0
    torch.testing.assert_close(tuned.lm_head.weight, base.lm_head.weight)

    def elbo(model):
        return dstrain.evaluate(model, pairs / "valid.jsonl", ["elbo"], draws=2)["elbo"]

    assert elbo(adapter) == pytest.approx(elbo(merged), rel=1e-5)
    for name, more in (("continued", [LORA]), ("whole", [])):
        still = [f"model.name={adapter}", "train.steps=1", "train.lr=0", *more]
        again = train_here(diffusion_config(kind, "", *still, output=tmp_path / name)).model
        assert elbo(again) == pytest.approx(elbo(merged), rel=1e-5), name


@pytest.mark.parametrize("kind", released_formats.KINDS)
def test_a_released_checkpoint_writes_scores_and_tunes(make_config, tmp_path, kind):
    folder, stock, tokenizer = released_formats.save_released(tmp_path / kind, kind)
    model = dstrain.load(folder)
    info = model.method.architecture.diffusion
    assert (info.shift, info.block_size) == (kind == "dream", {"sdar": 4, "a2d-bd3lm": 32}.get(kind))
    stock.set_attn_implementation("eager")
    plain = Plain(stock.eval(), info.mask_token_id, info.shift, info.block_size)

    turn = [{"role": "user", "content": PROMPTS[0]}]
    text = tokenizer.apply_chat_template(
        turn, add_generation_prompt=True, tokenize=False, enable_thinking=False
    )
    prompt = tokenizer(text, add_special_tokens=False).input_ids
    special = {
        *model.method.architecture.tokenizer.special_ids,
        *range(len(tokenizer), stock.config.vocab_size),
    }
    written = plain.write(prompt, 5, sorted(special - set(info.end_token_ids)), info.end_token_ids)
    assert model.generate(PROMPTS[0], max_new_tokens=5) == tokenizer.decode(written).strip()

    rows = tiny.write_rows(tmp_path / "row.jsonl", [{"prompt": PROMPTS[0], "response": "one"}])
    [tokens] = model.method.layout([Example(PROMPTS[0], "one")])
    assert tokens.ids[~tokens.answer].tolist() == prompt, "training and generation read the same prompt"
    ending = tokenizer.decode(tokens.ids[tokens.roles == Role.END])
    assert ending == {"llada": "<|eot_id|>", "modernbert-chat": "\n[/Answer][PAD]"}.get(kind, "<|im_end|>")
    if tokens.answer.sum() < 8:
        scores = dstrain.evaluate(model, rows, ["elbo"], draws=512)
        assert (
            abs(scores["elbo"] + plain.elbo(tokens) / tokens.answer.sum()) <= 4 * scores["elbo_stderr"] + 1e-5
        )

    run = train_here(
        make_config(
            tmp_path / "run", f"model.name={folder}", f"data.train={rows}", "train.lr=3e-3", "method.canvas=1"
        )
    )
    before, after = (dstrain.evaluate(name, rows, ["elbo"], draws=16)["elbo"] for name in (model, run.model))
    assert after < before and len(logged(run.output, "loss")) == 4
    assert dstrain.load(run.model).method.architecture.diffusion == info.model_copy(update={"canvas": 1})
    assert by_script(run.model) == dstrain.load(run.model).generate(PROMPTS, max_new_tokens=6)
    assert not (folder / "imported").exists()


def test_each_checkpoint_exports_with_the_blocks_that_it_had(diffusion_config, tmp_path):
    config = diffusion_config(
        "llama", "canvas: 4", "checkpoint.keep=9", "train.lr=1e-3", output=tmp_path / "run"
    )
    train_here(config, "train.stop_after=2")
    for change in ("method.shift=false", "method.mask_token=<|im_end|>"):
        with pytest.raises(dstrain.UserError, match="cannot go on with another"):
            train_here(config, change, accept_changes=True)
    later = train_here(config, "method.block_size=2", accept_changes=True).model
    for export, size in ((dstrain.export(config.output, tmp_path / "early", step=2), None), (later, 2)):
        assert transformers.AutoConfig.from_pretrained(export).diffusion["block_size"] == size
        assert by_script(export) == dstrain.load(export).generate(PROMPTS, max_new_tokens=6)


def test_a_protein_is_written_without_spaces(make_config, tmp_path):
    folder = tiny.save_masked_model(tmp_path / "esm", "esm", tokenizer=tiny.make_protein_tokenizer(tmp_path))
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "MKTAYIAKQR"}])
    settings = [f"model.name={folder}", f"data.train={rows}", "method.canvas=1", "train.lr=1e-3"]
    model = dstrain.load(export := train_here(make_config(tmp_path / "run", *settings)).model)
    assert re.fullmatch(r"MKT\S+AYI", model.infill(["MKT", 5, "AYI"])) and re.fullmatch(
        r"\S+", model.infill([9])
    )
    assert runpy.run_path(f"{export}/sample.py")["sample"]("", 6) == model.generate("", max_new_tokens=6)


def test_a_response_stops_at_a_templates_plain_end_text(tmp_path, monkeypatch):
    folder, _, tokenizer = released_formats.save_released(tmp_path / "chat", "modernbert-chat")
    wanted = iter(tokenizer("one two\n[/Answer]", add_special_tokens=False).input_ids)

    def propose(chooser, hidden, masks, decoding, ranking):  # runs out if the sampler goes on
        return [torch.full((len(hidden),), next(wanted)), torch.zeros(len(hidden)), -masks.positions]

    monkeypatch.setattr("dstrain.methods.diffusion.sampling.sampler.propose", propose)
    assert dstrain.load(folder).generate("eins") == "one two"


@pytest.mark.parametrize("adapter", ["null", "{kind: lora}", "{kind: bottleneck, reduction: 4}"])
def test_xlm_r_is_stretched_by_interpolation(make_config, masked_model, tmp_path, adapter):
    rows = tiny.write_rows(tmp_path / "long.jsonl", [{"prompt": "eins " * 100, "response": "one two"}])
    settings = ["model.max_positions=127", f"model.adapter={adapter}", f"data.train={rows}", "train.lr=0"]
    config = make_config(tmp_path / "run", *settings, "train.steps=1", "data.overlong=fail")
    export = train_here(config).model
    loaded = dstrain.load(export)
    table = loaded.network.model.base_model.embeddings.position_embeddings.weight
    old = load_file(masked_model() / "model.safetensors")["roberta.embeddings.position_embeddings.weight"]
    torch.testing.assert_close(torch.cat([table[:2], table[2::2]]), old, rtol=0, atol=1e-5)
    torch.testing.assert_close(table[3::2], (old[2:-1] + old[3:]) / 2, rtol=0, atol=1e-5)
    assert loaded.method.max_length == 127 and dstrain.plan(config, synthetic=True).fits
    if "bottleneck" not in adapter:
        [tokens] = loaded.method.layout([Example("eins " * 100, "")])
        scores = dstrain.evaluate(
            loaded, tiny.write_rows(rows, [{"prompt": "eins " * 100, "response": ""}]), ["elbo"]
        )
        assert scores["elbo"] == pytest.approx(
            -Plain(load_stock(export), loaded.method.banned[0]).elbo(tokens), rel=1e-5
        )


@pytest.mark.parametrize(
    ("kind", "positions", "message"),
    [
        ("modernbert", 99, "has none"),
        ("llama", 999, "has none"),
        ("esm", 99, "has none"),
        ("bert", 9, "has 66 already"),
    ],
)
def test_only_learned_positions_are_stretched(diffusion_config, kind, positions, message):
    with pytest.raises(dstrain.UserError, match=message):
        train_here(diffusion_config(kind, "", f"model.max_positions={positions}"))
