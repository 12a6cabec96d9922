"""ESM, DeBERTa and ELECTRA: their variants, their files on the Hub, and what each needs under ZeRO-3."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import dstrain
from dstrain.errors import UserError
from dstrain.models.attention.packing import Packing
from dstrain.models.attention.patterns import CAUSAL
from dstrain.models.hf.export_info import read_export_info
from dstrain.models.masked import EncoderPass
from tests import tiny
from tests.launching import train_each, train_here
from tests.loading import untrained
from tests.methods.diffusion.reference import PlainDiffusion
from tests.reference import assert_run_matches, saved_tensors

CPU = torch.device("cpu")
LENGTHS = [5, 60, 2, 17, 9, 3]
PROTEINS = [{"prompt": "MKT" * size, "response": "ACD" + "E" * size} for size in range(1, 8)]

VARIANTS = {
    "ESM-2": ("esm", {}),
    "ESM-2 without token dropout": ("esm", {"token_dropout": False}),
    "ESM-2 with an untied head": ("esm", {"tie_word_embeddings": False}),
    "ESM-1b": ("esm", {"position_embedding_type": "absolute", "emb_layer_norm_before": True}),
    "DeBERTa-v3": ("deberta-v2", {"conv_kernel_size": 0}),
    "DeBERTa with its newer head": ("deberta-v2", {"legacy": False, "norm_rel_ebd": "none"}),
    "DeBERTa with a wide convolution": ("deberta-v2", {"conv_kernel_size": 7, "conv_groups": 2}),
    "DeBERTa without buckets": ("deberta-v2", {"position_buckets": -1, "max_relative_positions": 6}),
    "DeBERTa with keys for positions": ("deberta-v2", {"share_att_key": False, "embedding_size": 12}),
    "DeBERTa, absolute": ("deberta-v2", {"relative_attention": False, "position_biased_input": True}),
    "ELECTRA of one width": ("electra", {"embedding_size": 16}),
}


def save_variant(folder, variant):
    model_type, settings = VARIANTS[variant]
    return tiny.save_masked_model(folder, model_type, **settings)


def stock(folder):
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def assert_same_logits(network, model):
    """Each example has its own share of masks."""
    ids = torch.randint(4, 24, (sum(LENGTHS),), generator=torch.Generator().manual_seed(0))
    ids[1::3] = network.architecture.tokenizer.stock.mask_token_id
    expected = torch.cat([model(example[None]).logits[0] for example in ids.split(LENGTHS)])
    logits = network.through_head(network.encode(ids, Packing(LENGTHS, CPU)), F.linear)
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture
def network_of(make_config):
    return lambda folder: untrained(make_config("unused", f"model.name={folder}"))[1]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variants_logits_equal_a_stock_models(network_of, tmp_path, variant):
    assert_same_logits(network_of(save_variant(tmp_path, variant)), stock(tmp_path))


def test_esm_rotates_by_the_given_positions(network_of, masked_model):
    ids, positions = torch.arange(4, 10), np.array([0, 1, 2, 1, 2, 9])
    one = EncoderPass(ids, Packing([6], CPU), positions=positions)
    [states] = network_of(masked_model("esm")).encode_together(one)
    expected = stock(masked_model("esm")).esm(
        ids[None], torch.ones(1, 6), position_ids=torch.from_numpy(positions)[None]
    )
    torch.testing.assert_close(states, expected.last_hidden_state[0], rtol=1e-4, atol=1e-5)


def test_esm_stays_finite_on_an_example_of_masks_alone(network_of, masked_model):
    network = network_of(masked_model("esm"))
    masks = torch.full((3,), network.model.config.mask_token_id)
    assert network.encode(masks, Packing([3], CPU)).isfinite().all()


def test_two_ranks_that_keep_nothing_gathered_equal_plain_pytorch(make_config, masked_model, tmp_path):
    newer = save_variant(tmp_path / "newer", "DeBERTa with its newer head")
    models = [newer, *map(masked_model, ["deberta-v2", "electra", "esm"])]
    settings = ["deepspeed=tests/engine/nothing_gathered.json", "train.gradient_checkpointing=true"]
    settings += ["train.eps=1e-4", "train.steps=2", "train.micro_batch_tokens=40", "train.weight_decay=0.1"]
    configs = [
        make_config(tmp_path / f"run-{model.name}", f"model.name={model}", *settings) for model in models
    ]
    for config, outcome in zip(configs, train_each(configs, ranks=2), strict=True):
        trace = PlainDiffusion(config).trace()
        assert_run_matches(config.output, trace)
        exported, base = stock(outcome.model), stock(config.model.name)
        for name, weight in exported.named_parameters():
            expected = trace.weights.get(f"model.{name}", base.get_parameter(name))
            torch.testing.assert_close(weight, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("variant", "bias"),
    [("ESM-2", "lm_head.bias"), ("DeBERTa with its newer head", "lm_predictions.lm_head.bias")],
)
def test_a_bias_outside_the_decoder_is_trimmed_and_restored(make_config, tmp_path, variant, bias):
    base = save_variant(tmp_path / "base", variant)
    outcome = train_here(make_config(tmp_path / "run", f"model.name={base}", "model.trim_vocab=true"))
    kept = read_export_info(tmp_path / "run/model").kept_ids
    before, after = (stock(folder).get_parameter(bias) for folder in (base, outcome.model))
    assert (before != after).nonzero().flatten().tolist() == kept
    assert torch.equal(after[kept], saved_tensors(outcome.output)[f"model.{bias}"])


@pytest.mark.parametrize(("kind", "tensors"), [("lora", 8), ("bottleneck", 16)])
@pytest.mark.parametrize("variant", ["ESM-2", "DeBERTa with its newer head", "ELECTRA of one width"])
def test_an_adapter_is_planned_trained_and_loaded(make_config, tmp_path, variant, kind, tensors):
    base = save_variant(tmp_path / "base", variant)
    config = make_config(
        tmp_path / "run", f"model.name={base}", f"model.adapter.kind={kind}", "train.steps=2"
    )
    outcome = train_here(config)
    saved, model = saved_tensors(outcome.output), dstrain.load(outcome.model)
    assert sum(kind in name for name in saved) == tensors
    assert dstrain.plan(config).trained_parameters == sum(tensor.numel() for tensor in saved.values())
    assert model.generate("eins zwei", length=3)


@pytest.mark.parametrize("adapter", ["null", "{kind: lora}"])
def test_a_protein_models_export_keeps_its_tokenizer(make_config, tmp_path, adapter):
    tokenizer = tiny.make_protein_tokenizer(tmp_path / "base")
    base = tiny.save_masked_model(tmp_path / "base", "esm", tokenizer=tokenizer)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", PROTEINS)
    settings = f"model.name={base}", f"data.train={rows}", f"model.adapter={adapter}"
    outcome = train_here(make_config(tmp_path / "run", *settings))
    exported = transformers.AutoTokenizer.from_pretrained(outcome.model)
    assert exported("MKT<mask>").input_ids == tokenizer("MKT<mask>").input_ids
    loaded = dstrain.load(outcome.model).method.architecture.tokenizer
    assert loaded.decode(loaded.encode(["M K TA"])[0]) == "MKTA"


def test_esm_reads_the_rotary_frequencies_of_the_hubs_files(network_of, tmp_path, messages):
    file = save_variant(tmp_path, "ESM-2") / "model.safetensors"
    tensors = {name: tensor for name, tensor in load_file(file).items() if "inv_freq" not in name}
    for layer in (0, 1):
        name = f"esm.encoder.layer.{layer}.attention.self.rotary_embeddings.inv_freq"
        tensors[name] = torch.tensor([1.0, 0.2, 0.03, 0.004])
    tensors["esm.embeddings.position_embeddings.weight"] = torch.zeros(66, 16)
    save_file(tensors, file)
    assert_same_logits(network_of(tmp_path), stock(tmp_path))
    assert not messages()


@pytest.mark.parametrize("is_v3", [False, True])
def test_deberta_reads_the_head_of_the_hubs_files(network_of, tmp_path, messages, is_v3):
    model = stock(tiny.save_masked_model(tmp_path, "deberta-v2", legacy=False))
    transformers.AutoConfig.from_pretrained(tmp_path, legacy=True).save_pretrained(tmp_path)
    extras = {"mask_predictions.classifier.weight": torch.zeros(1, 16)} if is_v3 else {}
    save_file(model.state_dict() | extras, tmp_path / "hub.safetensors")
    (tmp_path / "hub.safetensors").replace(tmp_path / "model.safetensors")
    assert_same_logits(network_of(tmp_path), model)
    assert "head is poor" in messages() if is_v3 else not messages()


def test_deberta_refuses_another_attention(make_config, network_of, masked_model, tmp_path):
    folder = masked_model("deberta-v2")
    with pytest.raises(UserError, match="attention cannot be changed"):
        network_of(folder).use_pattern(CAUSAL)
    with pytest.raises(UserError, match="attention cannot be changed"):
        train_here(make_config(tmp_path, f"model.name={folder}", "method.name=cmlm"))


def test_an_electra_discriminator_is_refused(network_of, masked_model, tmp_path, messages):
    config = transformers.AutoConfig.from_pretrained(masked_model("electra"))
    tiny.save_model(tmp_path, transformers.AutoModelForPreTraining, config, tiny.make_tokenizer())
    with pytest.raises(UserError, match=r"is a discriminator.*Use its generator"):
        network_of(tmp_path)
    assert not messages()


def test_a_folding_model_is_refused(network_of, tmp_path):
    config = transformers.AutoConfig.from_pretrained(save_variant(tmp_path, "ESM-2"), is_folding_model=True)
    config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="predicts protein structures"):
        network_of(tmp_path)


def test_a_bf16_export_keeps_esms_rotary_frequencies(make_config, masked_model, tmp_path):
    outcome = train_here(make_config(tmp_path / "run", f"model.name={masked_model('esm')}", "train.steps=1"))
    dstrain.export(outcome.output, tmp_path / "bf16", dtype="bf16")
    exported, base = (stock(folder).esm.rotary_emb for folder in (tmp_path / "bf16", masked_model("esm")))
    assert torch.equal(exported.inv_freq, base.inv_freq)
