"""`sft` on the real engine."""

import json
from contextlib import suppress
from statistics import fmean

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dstrain
from dstrain.checkpoint.shards import Checkpoint
from dstrain.config.loading import load_config
from dstrain.errors import UserError
from dstrain.models.hf.hub import fetch_weights
from dstrain.runs.folder import open_run
from dstrain.storage.tensors import read_whole
from dstrain.training.spec import build_run_spec
from tests import tiny, tiny_lms
from tests.launching import train_each, train_here
from tests.tiny_lms import SEQ2SEQ, load_stock, stock_loss

FLAN = "google/flan-t5-small"
KINDS = ["llama", "qwen2", "gpt2", "opt", "gemma2", "bloom", "t5", "flan", "mt5"]
LORA = "model.adapter={kind: lora, rank: 2}"
ALL_OPTIONS = ("method.kl_weight=2", "method.neftune_alpha=5", "train.steps=3")


@pytest.fixture(scope="module")
def configure(lm, pairs, tmp_path_factory):
    """One step of seven examples, in micro-batches that leave a rank with filler."""
    sharded = tmp_path_factory.mktemp("deepspeed") / "sharded.json"
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    sharded.write_text(json.dumps({"zero_optimization": zero}))

    def make(kind, *overrides):
        values = {
            "output": str(tmp_path_factory.mktemp("run")),
            "model": {"name": kind if kind == FLAN else str(lm(kind)), "dropout": 0.0},
            "method": {"name": "sft", "decoding": {"max_new_tokens": 8}},
            "data": {"train": str(pairs / "train.jsonl")},
            "train": {"steps": 1, "batch_size": 7, "micro_batch_tokens": 36, "lr": 1e-2, "max_grad_norm": 0},
            "deepspeed": str(sharded),
        }
        return load_config(values, ["train.precision=fp32", *overrides])

    return make


@pytest.fixture(scope="module")
def on_two_ranks(configure, pairs, tmp_path_factory):
    """Finished runs by name, from one launch."""
    # Only one rank gets the long row, and so attends by another route than its peer.
    uneven = [*tiny.make_rows(6), {"prompt": " ".join(["rot"] * 70), "response": "red blue"}]
    uneven_file = tiny.write_rows(tmp_path_factory.mktemp("uneven") / "rows.jsonl", uneven)
    recomputed = ("train.gradient_checkpointing=true", f"data.train={uneven_file}")
    valid = (f"data.valid={pairs / 'valid.jsonl'}", "method.decoding.beams=2", "validation.probes=3")
    valid += (
        "validation.samples=2",
        "method.decoding.max_new_tokens=4",
    )  # a sharded token takes many gathers
    configs = {kind: configure(kind, f"method.prompt_weight={prompt_weight(kind)}") for kind in KINDS}
    for kind in ("llama", "t5"):
        configs[f"{kind} recomputed"] = configure(kind, *recomputed)
        configs[f"{kind} with options"] = configure(kind, *ALL_OPTIONS, *valid)
    configs["lora with options"] = configure("llama", *ALL_OPTIONS, *recomputed, *valid, LORA)
    with suppress(UserError):  # no network
        fetch_weights(FLAN)
        configs[FLAN] = configure(FLAN, "train.batch_size=3", "train.micro_batch_tokens=4096")
    train_each(configs.values(), ranks=2)
    return configs


def prompt_weight(kind):
    return 0.0 if kind in SEQ2SEQ else 0.5


def metrics(config):
    return [json.loads(line) for line in open_run(config.output).metrics.read_text().splitlines()]


def last_checkpoint(config):
    folder = open_run(config.output)
    path = folder.checkpoint(max(folder.checkpoint_steps()))
    return Checkpoint.open(path)


def exported(config):
    return load_file(f"{config.output}/model/model.safetensors")


@pytest.mark.parametrize("name", [*KINDS, "llama recomputed", "t5 recomputed", FLAN])
def test_sharded_loss_and_gradients_equal_plain_transformers(on_two_ranks, name):
    if name not in on_two_ranks:
        pytest.skip(f"{FLAN} could not be downloaded")
    config = on_two_ranks[name]
    spec, stock = build_run_spec(config), load_stock(config.model.name)
    examples = [spec.train[index] for index in spec.order.examples(1)]
    expected = stock_loss(stock, examples, spec.method.settings.prompt_weight)
    expected.backward()

    assert metrics(config)[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)
    moments = last_checkpoint(config).source("exp_avg")
    assert len(moments.shapes) == len(list(stock.parameters()))
    largest = max(float(parameter.grad.abs().max()) for parameter in stock.parameters())
    for key in moments.shapes:
        gradient = read_whole(moments, key) / (1 - config.train.betas[0])
        plain = stock.get_parameter(key.removeprefix("model.")).grad
        torch.testing.assert_close(gradient, plain, rtol=0, atol=1e-4 * largest, msg=key)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "t5", "flan", "mt5"])
def test_the_export_loads_in_transformers_with_the_trained_function(on_two_ranks, kind):
    config = on_two_ranks[kind]
    spec, trained = build_run_spec(config), load_stock(config.model.name)
    weights = last_checkpoint(config).source()
    for key in weights.shapes:
        trained.get_parameter(key.removeprefix("model.")).data = read_whole(weights, key)
    examples = [spec.train[0]]
    assert stock_loss(load_stock(f"{config.output}/model"), examples) == stock_loss(trained, examples)


@pytest.mark.parametrize("kind", ["llama", "t5", "lora"])
def test_noise_penalty_and_samples_survive_a_resume_on_other_ranks(on_two_ranks, kind, tmp_path):
    config = on_two_ranks[f"{kind} with options"]
    moved = load_config(config, [f"output={tmp_path}", "train.micro_batch_tokens=4096"])
    train_here(moved, "train.stop_after=1")
    train_here(moved)
    for one, two in zip(metrics(moved), metrics(config), strict=True):
        del one["tokens_per_s"], two["tokens_per_s"]
        assert one == pytest.approx(two, rel=2e-3, abs=1e-6)
    assert one["kl_loss"] > 1e-4
    assert one["loss"] == pytest.approx(one["tokens_loss"] + 2 * one["kl_loss"])
    assert not any("reference" in name for name in last_checkpoint(moved).manifest.shapes)

    samples = json.loads(open_run(config.output).samples.read_text().splitlines()[-1])["samples"]
    assert len(samples) == 2
    unsharded = dstrain.load(config.output).generate([sample["prompt"] for sample in samples])
    assert [sample["prediction"] for sample in samples] == unsharded


def test_the_reference_is_the_starting_model_without_dropout(configure):
    config = configure("gpt2", "method.kl_weight=1", "model.dropout=0.5", "validation.at_start=true")
    config = load_config(config, ["data.valid_fraction=0.3", "validation.samples=0"])
    train_here(config)
    at_start, at_end = map(json.loads, open_run(config.output).samples.read_text().splitlines())
    assert at_start["valid_kl_loss"] == pytest.approx(0, abs=1e-7)
    assert at_end["valid_kl_loss"] > 1e-4


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_probes_report_the_mean_loss_on_outputs_alone(on_two_ranks, kind):
    config = on_two_ranks[f"{kind} with options"]
    spec, stock, last = build_run_spec(config), load_stock(f"{config.output}/model"), metrics(config)[-1]
    for name, corpus in (("train", spec.train), ("valid", spec.valid)):
        expected = fmean(stock_loss(stock, [corpus[index]]).item() for index in range(3))
        assert last[f"{name}_output_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("trim", [False, True])
def test_a_model_learns_to_recite_and_its_export_chats_in_transformers(configure, tmp_path, trim):
    rows = [
        {"prompt": "rot", "response": "red dog or cat"},
        {"prompt": "blau", "response": "blue cat or dog"},
    ]
    config = configure(
        "llama",
        f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}",
        *("method.chat_template=chatml", f"model.trim_vocab={trim}", "method.decoding.beams=2"),
        *("train.steps=50", "train.batch_size=2", "train.lr=0.03", "train.max_grad_norm=1"),
        *("train.micro_batch_tokens=4096", "deepspeed=zero3_resident", "validation.probes=2"),
    )
    folder = train_here(config).model
    assert metrics(config)[-1]["train_bleu"] == pytest.approx(100)
    assert dstrain.load(folder).generate(["rot", "blau"]) == [row["response"] for row in rows]
    if not trim:
        chat = transformers.pipeline("text-generation", folder, max_new_tokens=9, do_sample=False)
        [result] = chat([{"role": "user", "content": "rot"}])
        assert result["generated_text"][-1]["content"] == rows[0]["response"]


@pytest.mark.parametrize("kind", ["t5", "flan"])
def test_a_trimmed_seq2seq_model_trains_and_exports_its_whole_vocabulary(configure, lm, kind):
    config = configure(kind, "model.trim_vocab=true", "data.valid_fraction=0.2", "method.decoding.beams=2")
    train_here(config, "method.kl_weight=1")
    base, trained = load_stock(lm(kind)), load_stock(f"{config.output}/model")
    changed = (base.lm_head.weight != trained.lm_head.weight).any(1).nonzero().squeeze(1)
    assert changed.tolist() == build_run_spec(config).used_ids().tolist()


def test_trimming_is_refused_on_the_plain_path(configure):
    with pytest.raises(UserError, match="trim_vocab does not work on the plain path"):
        train_here(configure("bloom", "model.trim_vocab=true"))


def test_rows_whose_response_does_not_fit_are_an_error_and_never_nan(configure):
    with pytest.raises(UserError, match="no row to train on"):
        train_here(configure("llama", "data.max_length=3"))


def test_a_checkpoint_without_its_head_is_an_error(configure, tmp_path):
    folder = tiny_lms.save_lm(tmp_path, "qwen2")
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(UserError, match="no language-model head"):
        train_here(configure("qwen2", f"model.name={folder}"))


def test_t5_in_fp16_is_refused_with_bf16_offered(configure):
    with pytest.raises(UserError, match="Use bf16"):
        configure("t5", "train.precision=fp16")


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_bf16_with_dropout_resumes_bit_for_bit(configure, kind):
    settings = (*ALL_OPTIONS, "train.precision=bf16", "model.dropout=0.1", "train.micro_batch_tokens=4096")
    whole, broken = configure(kind, *settings), configure(kind, *settings)
    train_here(whole)
    train_here(broken, "train.stop_after=2")
    train_here(broken)
    torch.testing.assert_close(exported(broken), exported(whole), rtol=0, atol=0)
