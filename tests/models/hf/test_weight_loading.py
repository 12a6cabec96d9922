"""Weights load from every form that a Hub folder takes, or are refused. None is left random."""

import json
import math
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import dstrain
from dstrain.models.hf import weight_files
from dstrain.models.hf.architecture import load_architecture
from dstrain.storage.tensors import read_whole
from tests.launching import train_here
from tests.loading import untrained
from tests.reference import logged, saved_tensors

IDS = torch.tensor([[0, 11, 12, 13, 2]])


@pytest.fixture
def bert(tmp_path, masked_model):
    """A model folder without weights, and the weights, with every tied name among them."""
    folder = Path(shutil.copytree(masked_model("bert"), tmp_path / "bert"))
    (folder / "model.safetensors").unlink()
    stock = transformers.AutoModelForMaskedLM.from_pretrained(masked_model("bert"))
    return folder, {name: tensor.clone() for name, tensor in stock.state_dict().items()}


def save(folder, tensors, kind="model.safetensors", shards=1):
    write = torch.save if kind.endswith(".bin") else safetensors.torch.save_file
    if shards == 1:
        return write(tensors, folder / kind)
    stem, suffix = kind.split(".")
    weight_map = {name: f"{stem}-{index % shards}.{suffix}" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        write({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    return (folder / f"{kind}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def logits_of(folder, make_config):
    return untrained(make_config("unused", f"model.name={folder}"))[1].model(IDS).logits


def stock_logits(folder):
    return transformers.AutoModelForMaskedLM.from_pretrained(folder)(IDS).logits


@pytest.mark.parametrize("kind", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("shards", [1, 3])
def test_every_file_layout_gives_the_same_model(bert, make_config, masked_model, kind, shards):
    save(*bert, kind, shards)
    torch.testing.assert_close(logits_of(bert[0], make_config), stock_logits(masked_model("bert")))
    original = weight_files.open_weights(masked_model("bert"))
    files = weight_files.open_weights(bert[0])
    assert all(torch.equal(files.read(name, 1, 2), original.read(name, 1, 2)) for name in original.shapes)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        ),
        lambda name: name.removeprefix("bert."),
        lambda name: None if "word_embeddings" in name or name == "cls.predictions.bias" else name,
    ],
    ids=["gamma and beta", "no prefix", "only the other side of each tie"],
)
def test_other_key_names_load(bert, make_config, masked_model, rename):
    folder, tensors = bert
    save(folder, {rename(name): tensor for name, tensor in tensors.items() if rename(name)})
    torch.testing.assert_close(logits_of(folder, make_config), stock_logits(masked_model("bert")))


def test_only_tensors_that_transformers_would_mention_are_warned_of(lm, make_config, tmp_path, messages):
    folder = Path(shutil.copytree(lm("t5"), tmp_path / "t5"))
    known = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    save(folder, tensors | {known: torch.ones(2), "score.weight": torch.ones(2)})
    untrained(make_config("unused", f"model.name={folder}", "method.name=sft"))
    assert "has tensors that its config does not use: score.weight." in messages()


def test_a_head_that_differs_from_the_embedding_stays_untied(bert, make_config, tmp_path):
    folder, tensors = bert
    save(
        folder,
        {**tensors, "cls.predictions.decoder.weight": tensors["cls.predictions.decoder.weight"].flip(0)},
    )
    outcome = train_here(make_config(tmp_path / "run", f"model.name={folder}", "train.lr=0", "train.steps=1"))
    torch.testing.assert_close(stock_logits(outcome.model), stock_logits(folder))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda name, tensor: None if name.startswith("cls.") else tensor, "has no language-model head"),
        (
            lambda name, tensor: None if "layer.1.output" in name else tensor,
            r"not complete.*layer\.1\.output",
        ),
        (
            lambda name, tensor: tensor[1:] if "position_emb" in name else tensor,
            r"\[65, 16\].*needs \[66, 16\]",
        ),
    ],
)
def test_missing_and_misshapen_tensors_are_refused(bert, make_config, spoil, message):
    folder, tensors = bert
    save(folder, {name: new for name, tensor in tensors.items() if (new := spoil(name, tensor)) is not None})
    with pytest.raises(dstrain.UserError, match=message):
        logits_of(folder, make_config)


@pytest.mark.parametrize("kind", ["model.safetensors", "pytorch_model.bin"])
def test_a_cut_or_missing_shard_is_named(bert, make_config, kind):
    save(*bert, kind, shards=2)
    [shard] = bert[0].glob("*-1.*")
    shard.write_bytes(shard.read_bytes()[:-300])
    with pytest.raises(dstrain.UserError, match=f"{shard.name} is damaged"):
        logits_of(bert[0], make_config)
    shard.unlink()
    with pytest.raises(dstrain.UserError, match=f"{shard.name} is missing"):
        logits_of(bert[0], make_config)


@pytest.mark.parametrize(
    ("kind", "shards", "named"),
    [
        ("model.safetensors", 2, "model-0.safetensors with 1 more"),
        ("pytorch_model.bin", 1, "pytorch_model.bin"),
    ],
)
def test_a_second_set_of_weights_is_warned_of_if_it_differs(bert, messages, kind, shards, named):
    folder, tensors = bert
    save(folder, tensors)
    save(folder, {name: tensor.bfloat16() for name, tensor in tensors.items()}, kind, shards)
    weight_files.open_weights(folder)
    assert not messages()
    save(folder, {name: tensor + 0.1 for name, tensor in tensors.items()}, kind, shards)
    weight_files.open_weights(folder)
    assert f"two different sets of weights: model.safetensors, which is used, and {named}," in messages()


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "t5"])
@pytest.mark.parametrize("gone", ["tokenizer*", "tokenizer.json"])
def test_a_folder_without_a_vocabulary_says_so(lm, tmp_path, kind, gone):
    folder = shutil.copytree(lm(kind), tmp_path / kind, ignore=shutil.ignore_patterns(gone))
    with pytest.raises(dstrain.UserError, match=r"has no tokenizer files\. Copy"):
        _ = load_architecture(str(folder)).tokenizer


def test_a_pickle_that_holds_code_is_not_run(bert, make_config, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    save(bert[0], {**bert[1], "extra": Payload()}, "pytorch_model.bin")
    with pytest.raises(dstrain.UserError, match="could run code"):
        logits_of(bert[0], make_config)
    assert not (tmp_path / "ran").exists()


@given(st.data())
def test_any_slice_reads_as_from_the_whole_tensor(masked_model, data):
    files = weight_files.open_weights(masked_model())
    name = data.draw(st.sampled_from(sorted(files.shapes)))
    start = data.draw(st.integers(0, math.prod(files.shapes[name]) - 1))
    stop = data.draw(st.integers(start + 1, math.prod(files.shapes[name])))
    whole = safetensors.torch.load_file(masked_model() / "model.safetensors")[name]
    assert torch.equal(files.read(name, start, stop), whole.flatten()[start:stop])
    assert torch.equal(read_whole(files, name), whole)


def test_a_random_start_needs_no_weights_and_follows_the_seed(bert, make_config, tmp_path):
    def start(name, seed):
        settings = ("model.init=random", "train.lr=0", "train.steps=1", f"train.seed={seed}")
        return saved_tensors(
            train_here(make_config(tmp_path / name, f"model.name={bert[0]}", *settings)).output
        )

    first, again, other = start("first", 1), start("again", 1), start("other", 2)
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    table = "model.bert.embeddings.word_embeddings.weight"
    assert not torch.equal(first[table], other[table])
    assert first[table].std() == pytest.approx(0.02, rel=0.1)
    assert first["model.bert.embeddings.LayerNorm.weight"].eq(1).all()
    assert math.isfinite(logged(tmp_path / "first", "loss")[0])
