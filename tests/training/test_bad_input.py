"""Bad input is refused before a weight is read or a file is written."""

import shutil

import pytest
import transformers

import dstrain
from dstrain.training import trainer
from tests.launching import train_here


@pytest.fixture(scope="module")
def bad(tmp_path_factory, masked_model):
    folder = tmp_path_factory.mktemp("bad")
    (folder / "empty.jsonl").write_text("")
    (folder / "malformed.jsonl").write_text('{"prompt": "a", "response": "b"}\n{"prompt": "a", "respo\n')
    transformers.GPT2Config().save_pretrained(shutil.copytree(masked_model(), folder / "causal"))
    shutil.copytree(masked_model(), folder / "no-weights", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copytree(masked_model(), folder / "no-tokenizer", ignore=shutil.ignore_patterns("tokenizer*"))
    shutil.copytree(masked_model(), folder / "remote-code")
    (folder / "remote-code/config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    )
    (folder / "remote-code/own.py").write_text("raise SystemExit('this must not run')")
    return folder


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train={bad}/absent.jsonl", r"absent\.jsonl does not exist"),
        ("data.train={bad}/empty.jsonl", r"empty\.jsonl is empty"),
        ("data.valid={bad}/malformed.jsonl", r"malformed\.jsonl, line 2"),
        ("data.max_length=65", "positions for 64 tokens"),
        ("data.max_length=3", r"no row to train on.*Raise data\.max_length"),
        ("train.batch_tokens=5", "batch_tokens is 5"),
        ("model.name={bad}/absent", "does not exist"),
        ("model.name={bad}", "has no config.json"),
        ("model.name={bad}/causal", "is a causal language model, so the config must name its method"),
        ("model.name={bad}/no-weights", "has no weights"),
        ("model.name={bad}/no-tokenizer", "has no tokenizer files"),
        ("model.name={bad}/remote-code", "custom code"),
        ("method.name=difusion", "Did you mean 'diffusion'"),
        ("method.name=json:loads", "must be a subclass"),
        ("method.lenght_weight=1", "Did you mean 'length_weight'"),
        ("validation.metrics=[blue]", "Did you mean 'bleu'"),
        ("output={bad}/empty.jsonl/run", "Cannot write to the output folder"),
    ],
)
def test_the_cause_is_named_early(make_config, bad, tmp_path, monkeypatch, override, message):
    monkeypatch.setattr(trainer, "load_train_module", lambda *_: pytest.fail("weights were about to load"))
    with pytest.raises(dstrain.UserError, match=message):
        train_here(make_config(tmp_path / "run", override.format(bad=bad)))
    assert not (tmp_path / "run").exists()


def test_more_ranks_than_gpus(make_config, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    with pytest.raises(dstrain.UserError, match="shows 2 GPUs"):
        dstrain.train(make_config("unused"), ranks=3)
