"""TIES and DARE, against peft's functions and plain PyTorch on whole task vectors."""

import json
from unittest import mock

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft.utils import merge_utils
from torch.nn.utils import parameters_to_vector
from typer.testing import CliRunner

import dstrain
from dstrain.cli import app
from dstrain.errors import UserError
from dstrain.experts import sparse_merges
from dstrain.experts.sparse_merges import Dare, Ties, trim_threshold
from dstrain.storage.tensors import read_whole
from tests.experts.samples import ANIMALS, TASKS
from tests.launching import train_here
from tests.tiny_lms import load_stock


class Tensors:
    def __init__(self, **tensors):
        self.tensors, self.longest_read = tensors, 0
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def read(self, name, start, stop):
        self.longest_read = max(self.longest_read, stop - start)
        return self.tensors[name].view(-1)[start:stop]


def split(vector):
    return Tensors(first=vector[:7], second=vector[7:])


def joined(source):
    return torch.cat([read_whole(source, name) for name in source.shapes])


def plain_ties(deltas, weights, density):
    kept = int(density * deltas.shape[1])
    least = deltas.abs().sort(descending=True).values[:, kept - 1 : kept] if kept else torch.inf
    trimmed = deltas * (deltas.abs() >= least) * torch.tensor(weights)[:, None]
    agrees = torch.where(trimmed.sum(0) >= 0, trimmed > 0, trimmed < 0)
    return (trimmed * agrees).sum(0) / agrees.sum(0).clamp(min=1)


@given(
    st.lists(st.sampled_from([0.0, 0.5, 1.0, 2.0, -1.0]), min_size=1, max_size=5),
    st.floats(0.01, 1),
    st.integers(0, 99),
)
def test_ties_in_pieces_is_ties_on_whole_vectors(weights, density, seed):
    torch.manual_seed(seed)
    base = torch.randint(-4, 5, (40,)).float()
    deltas = torch.randint(-4, 5, (len(weights), 40)).float()  # with equal magnitudes, and tied votes
    deltas[:, [0, 7]] = 1
    experts = [split(base + delta) for delta in deltas]
    with mock.patch.object(sparse_merges, "_PIECE", 9):
        merged = joined(Ties(split(base), experts, density).merged(weights))
    torch.testing.assert_close(merged, base + plain_ties(deltas, weights, density))
    assert max(expert.longest_read for expert in experts) <= 9


@given(
    st.lists(st.floats(width=32, allow_nan=False).filter(bool), min_size=8, max_size=30), st.floats(0.2, 1)
)
def test_the_threshold_is_exact_and_passes_over_unchanged_tensors(values, density):
    delta, frozen = torch.tensor(values), torch.ones(100)
    expert = Tensors(frozen=frozen, **split(delta).tensors)
    base = Tensors(frozen=frozen, **split(torch.zeros_like(delta)).tensors)
    assert trim_threshold(expert, base, density) == delta.abs().topk(int(density * len(delta))).values[-1]


@given(st.integers(), st.integers(0, 39), st.integers(1, 40), st.integers(1, 9))
def test_dare_gives_the_same_entries_in_any_slice(seed, start, length, piece):
    merged = Dare(Tensors(w=torch.zeros(80)), [Tensors(w=torch.ones(80))] * 2, 0.5, seed).merged([1, 10])
    whole = read_whole(merged, "w")
    with mock.patch.object(sparse_merges, "_PIECE", piece):
        assert torch.equal(merged.read("w", start, start + length), whole[start : start + length])


def test_dare_keeps_its_density_independently_by_seed_expert_and_name():
    zeros, ones = (Tensors(a=torch.full([20_000], fill), b=torch.full([20_000], fill)) for fill in (0.0, 1.0))
    cases = [(0, [1, 0], "a"), (1, [1, 0], "a"), (0, [0, 1], "a"), (0, [1, 0], "b")]
    drawn = torch.stack([read_whole(Dare(zeros, [ones] * 2, 0.25, s).merged(w), n) for s, w, n in cases])
    assert drawn.unique().tolist() == [0, 4]
    torch.testing.assert_close(drawn.mean(1), torch.ones(4), atol=0.05, rtol=0)
    torch.testing.assert_close(drawn.corrcoef(), torch.eye(4), atol=0.03, rtol=0)


@pytest.mark.parametrize("algorithm", [Ties, lambda *given: Dare(*given, seed=0)])
def test_indices_stay_and_a_broken_expert_is_not_hidden(algorithm):
    base = Tensors(w=torch.zeros(4), ids=torch.arange(3))
    expert = Tensors(w=torch.tensor([1, 2, 3, torch.nan]), ids=torch.arange(3))
    merged = algorithm(base, [expert], 0.5).merged([1])
    torch.testing.assert_close(read_whole(merged, "ids"), torch.arange(3))
    assert read_whole(merged, "w").isnan().tolist() == [False, False, False, True]


def task_vectors(folders, base):
    """As transformers and peft load them, over the tensors that the first one changed. The rest must stay."""
    start = list(load_stock(base).parameters())

    def deltas(folder):
        is_whole = (folder / "config.json").exists()
        model = load_stock(folder if is_whole else base)
        model = model if is_whole else peft.PeftModel.from_pretrained(model, folder).merge_and_unload()
        return [(own - zero).detach() for own, zero in zip(model.parameters(), start, strict=True)]

    each = list(map(deltas, folders))
    changed = [place for place, delta in enumerate(each[0]) if delta.any()]
    assert not any(delta.any() for own in each for place, delta in enumerate(own) if place not in changed)
    return [parameters_to_vector(own[place] for place in changed) for own in each]


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_ties_is_pefts_on_the_whole_model(library, lm, kind, tmp_path):
    folders = [library(kind).folder(name) for name in TASKS]
    assert dstrain.merge(folders, tmp_path / "default", algorithm="ties")["weights"] == [1, 1, 1]
    dstrain.merge(folders, tmp_path / "given", algorithm="ties", density=0.6, weights=[0.5, 1.5, 1])
    *deltas, default, weighted = task_vectors([*folders, tmp_path / "default", tmp_path / "given"], lm("t5"))
    torch.testing.assert_close(default, merge_utils.ties(deltas, torch.ones(3), 0.2))
    torch.testing.assert_close(weighted, plain_ties(torch.stack(deltas), [0.5, 1.5, 1], 0.6))
    assert "algorithm: ties\ndensity: 0.2\n```" in (tmp_path / "default/README.md").read_text()


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_dare_is_pefts_with_the_same_masks(library, lm, kind, tmp_path):
    folders = [library(kind).folder(name) for name in TASKS][:2]
    for weights in ("1,0", "0,1", "0.7,-0.4"):
        words = ["experts", "merge", *folders, "--output", tmp_path / weights, "--weights", weights]
        words += ["--algorithm", "dare", "--density", "0.3", "--seed", "5"]
        assert CliRunner().invoke(app, list(map(str, words))).exit_code == 0
    written = [tmp_path / weights for weights in ("1,0", "0,1", "0.7,-0.4")]
    *deltas, first, second, merged = task_vectors([*folders, *written], lm("t5"))
    masks = [(alone != 0).float() for alone in (first, second)]
    assert masks[0][deltas[0] != 0].mean() == pytest.approx(0.3, abs=0.04)
    with mock.patch("torch.bernoulli", side_effect=masks):
        torch.testing.assert_close(merged, merge_utils.dare_linear(deltas, torch.tensor([0.7, -0.4]), 0.3))
    record = json.loads((written[-1] / "dstrain.json").read_text())["merge"]
    assert record == {"algorithm": "dare", "density": 0.3, "seed": 5}


@pytest.mark.parametrize(("kind", "algorithm"), [("full", "dare"), ("lora", "ties")])
def test_a_trial_scores_as_the_merge_that_is_written(library, rows, kind, algorithm, tmp_path):
    options = {"library": library(kind).path, "algorithm": algorithm, "search": rows}
    found = dstrain.merge(list(TASKS), tmp_path / "searched", trials=6, **options)
    assert found["loss"] == pytest.approx(dstrain.evaluate(found["output"], rows, ["loss"])["loss"], rel=1e-5)
    default = dstrain.merge(list(TASKS), tmp_path / "default", trials=1, **options)
    assert default["weights"] == pytest.approx([1 if algorithm == "ties" else 1 / 3] * 3)


def test_a_diffusion_adapter_keeps_its_mask_token_and_its_rows(make_config, lm, tmp_path):
    adapter = "model.adapter={rank: 2, tokens: [11]}"
    config = make_config(tmp_path / "run", f"model.name={lm('llama')}", adapter, "train.steps=2")
    expert = train_here(config, "method={name: diffusion, canvas: 4}").model
    dstrain.export(tmp_path / "run", tmp_path / "folded", merge=True, dtype="fp32")
    dstrain.merge([expert, expert], tmp_path / "merged", algorithm="ties", density=1)
    merged, folded = (dstrain.load(tmp_path / name) for name in ("merged", "folded"))
    torch.testing.assert_close(merged.network.state_dict(), folded.network.state_dict())
    assert merged.network.architecture.diffusion == folded.network.architecture.diffusion


def test_what_has_no_sparse_merge_is_refused(library, lm, tmp_path):
    for model, options, message in [
        (library().folder(ANIMALS), {"algorithm": "ties"}, "bottleneck adapters are new layers"),
        (lm("t5"), {"algorithm": "dare"}, r"Give that with --base\.$"),
        (lm("t5"), {"algorithm": "tie"}, "no merge algorithm 'tie'.*ties"),
        (lm("t5"), {"density": 0.5}, "--algorithm ties or dare"),
        *((lm("t5"), {"algorithm": "ties", "density": bad}, "above 0") for bad in (0, 20, torch.nan)),
    ]:
        with pytest.raises(UserError, match=message):
            dstrain.merge([model, model], tmp_path / "merged", **options)
    assert not list(tmp_path.iterdir())
