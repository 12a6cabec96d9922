"""Merges, against sums of whole tensors in plain PyTorch."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import dstrain
from dstrain.cli import app
from dstrain.errors import UserError
from dstrain.experts.search import search
from tests.experts.samples import ANIMALS, NUMBERS
from tests.tiny_lms import load_stock

PAIR = (ANIMALS, NUMBERS)


def whole(folder, base):
    if (folder / "config.json").exists():
        return load_stock(folder).state_dict()
    return peft.PeftModel.from_pretrained(load_stock(base), folder).merge_and_unload().state_dict()


@pytest.mark.parametrize("kind", ["full", "lora"])
@pytest.mark.parametrize("weights", [None, [1, 1], [0.7, -0.2]])
def test_task_vectors_add_up(library, lm, kind, weights, tmp_path):
    dstrain.merge(PAIR, tmp_path / "merged", weights=weights, library=library(kind).path)
    base = load_stock(lm("t5")).state_dict()
    (first, second), (a, b) = (
        (whole(library(kind).folder(name), lm("t5")) for name in PAIR),
        weights or (0.5, 0.5),
    )
    expected = {key: zero + a * (first[key] - zero) + b * (second[key] - zero) for key, zero in base.items()}
    torch.testing.assert_close(whole(tmp_path / "merged", lm("t5")), expected, rtol=1e-5, atol=1e-6)


def test_one_expert_at_weight_one_comes_back(library, tmp_path):
    dstrain.merge([folder := library("full").folder(ANIMALS)], tmp_path / "merged")
    assert (tmp_path / "merged/model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_bottlenecks_merge_by_their_mean_into_an_ordinary_expert(library, rows, embedder, tmp_path):
    folders, merged = [library().folder(name) for name in PAIR], tmp_path / "merged"
    words = ["experts", "merge", *folders, "--output", merged, "--weights", "3,1"]
    assert json.loads(CliRunner().invoke(app, list(map(str, words))).stdout)["weights"] == [0.75, 0.25]
    first, second, mean = (load_file(folder / "adapter_model.safetensors") for folder in (*folders, merged))
    torch.testing.assert_close(mean, {key: 0.75 * first[key] + 0.25 * second[key] for key in first})
    added = dstrain.add_expert(tmp_path / "new", merged, rows, name="both", embedder=str(embedder))
    assert (added.kind, added.keys) == ("bottleneck", 18)


@pytest.mark.parametrize("kind", ["full", "lora", "bottleneck"])
def test_searched_weights_are_no_worse_than_uniform_ones(library, rows, kind, tmp_path):
    found = dstrain.merge(PAIR, tmp_path / "searched", library=library(kind).path, search=rows, trials=7)
    dstrain.merge(PAIR, tmp_path / "uniform", library=library(kind).path)
    searched, uniform = (
        dstrain.evaluate(tmp_path / n, rows, ["loss"])["loss"] for n in ("searched", "uniform")
    )
    assert found["loss"] == pytest.approx(searched, rel=1e-5)
    assert searched <= uniform


def test_the_search_finds_the_bottom_of_a_bowl():
    found = search(lambda weights: (weights[0] - 1.25) ** 2 + (weights[1] - 0.25) ** 2, count=2, trials=40)
    assert found.weights == (1.25, 0.25)


def test_mismatches_are_refused_before_anything_is_written(library, lm, tmp_path):
    full, lora, t5, llama = (
        library(*case).folder(ANIMALS) for case in (["full"], ["lora"], [], ["bottleneck", "llama"])
    )
    for models, options, message in [
        ([full, lora], {}, "different kinds"),
        ([t5, llama], {}, "different tokenizers"),
        ([full, lm("flan")], {}, "different models"),
        ([full, full], {"weights": [1]}, "2 finite numbers"),
        ([full, full], {"weights": [1, 1], "base": str(lm("flan"))}, "another base model"),
        ([lm("t5"), lm("t5")], {"weights": [1, 1]}, "--base"),
    ]:
        with pytest.raises(UserError, match=message):
            dstrain.merge(models, tmp_path / "merged", **options)
    assert not list(tmp_path.iterdir())
