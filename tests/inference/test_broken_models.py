"""No answer and no score comes from weights, logits or likelihoods that are not finite."""

import math
import re
import shutil

import pytest
import safetensors.torch
import torch

import dstrain
from dstrain.api.evaluate import evaluate_predictions
from dstrain.errors import UserError
from dstrain.experts.library import open_library
from dstrain.inference.model import Model
from tests import tiny
from tests.launching import train_here
from tests.loading import untrained
from tests.release.test_release import root  # noqa: F401

ROWS = [
    {"prompt": prompt, "response": "one", "choices": ["one", "two"]}
    for prompt in ("eins", "zwei drei", "eins Zebra", "rot", "blau")
]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


def spoil(file, value):
    """Put `value` into the file's last tensor, and return a pattern for that tensor's name."""
    tensors = safetensors.torch.load_file(file)
    tensors[name := max(tensors)].view(-1)[-1] = value
    safetensors.torch.save_file(tensors, file)
    return re.escape(name.removeprefix("base_model.model."))


@pytest.mark.parametrize(
    ("model", "file", "value", "fault"),
    [
        ("models/llama", "model.safetensors", math.nan, "holds NaN"),
        ("models/t5", "model.safetensors", -math.inf, "holds infinite values"),
        ("exports/diffusion", "dstrain_heads.safetensors", math.nan, "holds NaN"),
        ("exports/lora", "adapter_model.safetensors", math.inf, "holds infinite values"),
    ],
)
def test_a_weight_that_is_not_finite_is_named(root, rows, model, file, value, fault):  # noqa: F811
    message = f"{model} is broken: its tensor {spoil(root / model / file, value)} {fault}"
    with pytest.raises(UserError, match=message):
        dstrain.evaluate(root / model, rows, ["accuracy", "loss"])
    with pytest.raises(UserError, match=message):
        dstrain.generate(root / model, rows)


def test_a_broken_expert_is_named_and_the_others_still_answer(root, rows):  # noqa: F811
    library = open_library(root / "library")
    name = spoil(library.folder("numbers") / "adapter_model.safetensors", math.nan)
    experts, message = dstrain.load(library.path), f"numbers-.* is broken: its tensor {name} holds NaN"
    with pytest.raises(UserError, match=message):
        dstrain.evaluate(experts, rows, ["accuracy"], expert="animals", all_experts=True)
    with pytest.raises(UserError, match=message):
        dstrain.merge(["animals", "numbers"], root / "merged", library=library.path, search=rows)
    assert math.isfinite(dstrain.evaluate(experts, rows, ["loss"], expert="animals")["loss"])


def test_a_weight_that_overflows_its_precision_is_named(root):  # noqa: F811
    name = spoil(root / "models/llama/model.safetensors", torch.finfo(torch.float32).max)
    with pytest.raises(UserError, match=f"{name} of .* overflows bf16"):
        dstrain.load(root / "models/llama", precision="bf16")


def test_an_export_that_would_overflow_is_not_written(make_config, masked_model, tmp_path):
    base = shutil.copytree(masked_model(), tmp_path / "base")
    name = spoil(base / "model.safetensors", 1e5)
    run = train_here(make_config(tmp_path / "run", f"model.name={base}", "train.stop_after=1")).output
    with pytest.raises(UserError, match=rf"{name} of .* holds 1e\+05, which overflows fp16"):
        dstrain.export(run, tmp_path / "out", dtype="fp16")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def breaks_on_zebras(make_config, lm, masked_model):
    """A model with finite weights, whose states overflow for a row that has a rare token."""

    def make(kind, method):
        base = masked_model() if kind == "masked" else lm(kind)
        model = Model(*untrained(make_config("unused", f"model.name={base}", f"method={{{method}}}")))
        tokenizer = model.method.architecture.tokenizer
        rare = set(tokenizer.encode(["eins Zebra"])[0]) - set(
            tokenizer.encode(["eins zwei drei rot blau one"])[0]
        )

        def overflow(module, inputs, output):
            return output.masked_fill(torch.isin(inputs[0], torch.tensor([*rare]))[..., None], math.inf)

        table = model.network.model.get_input_embeddings().weight
        for module in model.network.model.modules():
            if isinstance(module, torch.nn.Embedding) and module.weight is table:
                module.register_forward_hook(overflow)
        return model

    return make


@pytest.mark.parametrize(
    ("kind", "method", "decoding", "metrics"),
    [
        ("llama", "name: sft", {"max_new_tokens": 2, "temperature": 1}, ["accuracy", "loss"]),
        ("t5", "name: sft", {"max_new_tokens": 2, "beams": 2}, ["loss"]),
        ("masked", "name: cmlm", {"length": 2}, ["accuracy_norm"]),
        ("masked", "name: diffusion", {"steps": 1, "temperature": 1}, ["loss", "elbo"]),
        ("llama", "name: diffusion, block_size: 2", {"max_new_tokens": 2}, ["accuracy", "elbo"]),
    ],
)
def test_the_row_whose_outputs_are_not_finite_is_named(
    breaks_on_zebras, rows, kind, method, decoding, metrics
):
    model = breaks_on_zebras(kind, method)
    assert len(model.generate(["eins", "rot"], **decoding)) == 2
    with pytest.raises(UserError, match="its logits for prompt 3 are not finite"):
        model.generate([row["prompt"] for row in ROWS], **decoding)
    with pytest.raises(UserError, match=r"its logits for .*line 3 are not finite"):
        dstrain.generate(model, rows, decoding=decoding)
    for metric in metrics:
        with pytest.raises(UserError, match=r"its likelihoods for .*line 3 are not finite"):
            dstrain.evaluate(model, rows, [metric], draws=2)


def test_infilling_names_the_text(breaks_on_zebras):
    with pytest.raises(UserError, match="its logits for text 2 are not finite"):
        breaks_on_zebras("masked", "name: diffusion").infill([["eins", 1], ["eins Zebra", 1]])


def test_logits_are_refused_only_if_they_do_overflow(lm):
    model = dstrain.load(lm("llama"))
    head = model.network.model.get_output_embeddings()
    head.weight = torch.nn.Parameter(torch.zeros_like(head.weight), requires_grad=False)
    head.weight[5, 0] = 3e37
    model.generate("eins", max_new_tokens=2, temperature=1, top_k=2)
    head.weight[5], head.weight[6] = 3e38, -3e38
    model.network.model.model.norm.weight.mul_(100)
    with pytest.raises(UserError, match="its logits for prompt 1 are not finite"):
        model.generate("eins", max_new_tokens=2, temperature=1)


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_saved_likelihoods_that_are_not_finite_give_no_score(tmp_path, value):
    row = ROWS[0] | {"choice_likelihoods": [[value, 1], [value, 1]]}
    with pytest.raises(UserError, match=r"line 1: `choice_likelihoods` is damaged"):
        evaluate_predictions(tiny.write_rows(tmp_path / "rows.jsonl", [row]), ["accuracy"])
