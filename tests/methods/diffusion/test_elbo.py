"""The metric `elbo`, the ranking of choices by it, and the commands that reach the sampler."""

import json
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import dstrain
from dstrain.api.evaluate import evaluate_predictions
from dstrain.cli import app
from dstrain.data.example import Example
from dstrain.methods.base import Request
from dstrain.methods.diffusion.elbo import draw_weights
from tests import tiny
from tests.launching import train_here
from tests.methods.diffusion.plain import Plain


@pytest.fixture(scope="module")
def export(diffusion_config, tmp_path_factory):
    return train_here(diffusion_config("qwen2", "canvas: 4", output=tmp_path_factory.mktemp("canvas"))).model


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_blocks_of_one_score_what_the_causal_model_does(diffusion, lm, tmp_path):
    turns = [{"role": role, "content": "rot oder blau"} for role in ("user", "assistant") * 2]
    rows = [*tiny.make_rows(4), {"messages": turns}, {"text": "Hund und Katze " * 150}]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    scores = dstrain.evaluate(diffusion("phi3", "block_size: 1, mask_token: <|im_end|>"), data, ["elbo"])
    assert scores == {
        "elbo": pytest.approx(dstrain.evaluate(lm("phi3"), data, ["loss"])["loss"]),
        "elbo_stderr": 0,
    }


@given(st.integers(1, 40), st.integers(1, 20), st.integers(0, 99))
def test_a_set_of_draws_spaces_its_counts_evenly(length, size, key):
    blocks = np.arange(length) // size
    weights = draw_weights(blocks, 32, seed=0, key=key)
    for block in range(blocks[-1] + 1):
        own = weights[:16, blocks == block]
        counts = np.sort((own > 0).sum(1))
        assert (
            np.abs(counts - 0.5 - (np.arange(16) + 0.5) / 16 * own.shape[1]).max() <= 0.5 + own.shape[1] / 32
        )
        assert own.sum(1) == pytest.approx(own.shape[1])


@pytest.mark.parametrize(("kind", "settings"), [("llama", ""), ("llama", "block_size: 3"), ("bert", "")])
def test_the_standard_error_is_the_spread_over_seeds(diffusion, pairs, kind, settings):
    model, rows = diffusion(kind, settings), pairs / "valid.jsonl"
    runs = [dstrain.evaluate(model, rows, ["elbo"], draws=8, decoding={"seed": seed}) for seed in range(40)]
    stated = statistics.fmean(run["elbo_stderr"] ** 2 for run in runs) ** 0.5
    assert statistics.stdev(run["elbo"] for run in runs) == pytest.approx(stated, rel=0.35)
    assert dstrain.evaluate(model, rows, ["elbo"], draws=128)["elbo_stderr"] < stated / 2
    assert dstrain.evaluate(model, rows, ["elbo"], draws=1).keys() == {"elbo"}


def test_batches_ranks_and_a_saved_file_give_the_same_scores_and_samples(export, pairs, tmp_path):
    rows, options = pairs / "valid.jsonl", {"draws": 4, "decoding": {"temperature": 1.0, "max_new_tokens": 6}}
    files, metrics = [tmp_path / f"{number}.jsonl" for number in range(3)], ["elbo", "chrf"]
    first = dstrain.evaluate(export, rows, metrics, output=files[0], **options)
    assert evaluate_predictions(files[0], metrics) == first
    assert dstrain.evaluate(
        export, rows, metrics, batch_tokens=1, output=files[1], **options
    ) == pytest.approx(first)
    assert dstrain.evaluate(export, rows, metrics, ranks=2, output=files[2], **options) == pytest.approx(
        first
    )
    assert len({tuple(json.loads(line)["prediction"] for line in file.open()) for file in files}) == 1


@pytest.mark.parametrize("settings", ["canvas: 4", "block_size: 2"])
def test_choices_are_ranked_by_the_elbo_with_shared_draws(diffusion, tmp_path, settings):
    model, choices = diffusion("llama", settings), [" two three", " dog", " two three"]
    rows = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "eins", "response": " dog", "choices": choices}]
    )
    dstrain.evaluate(model, rows, ["accuracy"], draws=2048, output=tmp_path / "scored.jsonl")
    scored = json.loads((tmp_path / "scored.jsonl").read_text())["choice_likelihoods"]
    exact = map(
        Plain.like(model.method).elbo, model.method.layout([Example("eins", text) for text in choices])
    )
    assert [total for total, _ in scored] == pytest.approx(list(exact), abs=0.03)
    assert scored[0] == pytest.approx(scored[2], abs=1e-5)


@torch.no_grad()
def test_guidance_changes_a_choices_score_and_not_the_bound(diffusion):
    model, row = diffusion("llama", "block_size: 4, shift: false"), Example("eins zwei", "")
    [tokens], plain = model.method.layout([row]), Plain.like(model.method)
    masks = [plain.mask] * 4
    given, without = (plain.log_p([*prompt, *masks])[4] for prompt in (tokens.ids[:4], masks))
    request = Request([row], [0], model.method.decoding({"guidance": 0.5}))
    guided = (without + 1.5 * (given - without)).log_softmax(0)[tokens.ids[4]]
    assert model.method.score(model.network, request) == [(pytest.approx(guided.item(), rel=1e-5), 1)]
    assert model.method.elbos(model.network, request)[0].total == pytest.approx(
        given[tokens.ids[4]].item(), rel=1e-5
    )


def test_a_block_model_is_scored_at_the_block_size_asked_for(diffusion, pairs):
    def elbo(trained, **decoding):
        model = diffusion("llama", f"block_size: {trained}")
        return dstrain.evaluate(model, pairs / "valid.jsonl", ["elbo"], draws=2, decoding=decoding)

    assert elbo(4, block_size=2) == elbo(2) != elbo(4)


def test_plain_text_has_no_prompt_to_answer(export, tmp_path):
    with pytest.raises(dstrain.UserError, match="Use --metrics loss or elbo"):
        dstrain.evaluate(export, tiny.write_rows(tmp_path / "text.jsonl", [{"text": "Hund"}]))


def test_the_commands_pass_their_flags_on(export, pairs):
    model = dstrain.load(export)
    options = {"max_new_tokens": 8, "block_size": 4, "steps": 4, "remasking": "margin", "threshold": 0.9}
    options |= {"guidance": 0.5, "kv_cache": "dual", "mbr": 2, "temperature": 0.7, "end_tokens": "banned"}
    flags = [word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", value)]
    assert command("generate", export, "--prompt", "eins", *flags) == model.generate("eins", **options) + "\n"
    filled = command("generate", export, "--prefix", "eins", "--suffix", " drei", "--length", 2)
    assert filled == model.infill(["eins", 2, " drei"]) + "\n"
    scores = command("evaluate", export, "--data", pairs / "valid.jsonl", "--metrics", "elbo", "--draws", 4)
    assert json.loads(scores) == dstrain.evaluate(model, pairs / "valid.jsonl", ["elbo"], draws=4)
