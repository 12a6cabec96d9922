import json
import re
import shutil
from functools import cache

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import dstrain
from dstrain.errors import UserError
from dstrain.models.hf.architecture import load_architecture
from dstrain.runs.base_model import base_files, base_meta_model
from dstrain.storage.tensors import read_whole
from dstrain.training.spec import build_run_spec
from tests import tiny, tiny_lms
from tests.launching import train_each, train_here
from tests.methods.cmlm import plain
from tests.reference import assert_run_matches, saved_tensors, train_plainly

LORA = (
    "method.name=cmlm",
    "model.adapter={kind: lora, rank: 3, alpha: 5}",
    "train.steps=2",
    "train.eps=1e-4",
)
IDS = torch.tensor([[0, 11, 12, 13, 20, 2]])
FACTOR = "model.roberta.encoder.layer.0.attention.self.query.lora_B.default.weight"


def stock(folder):
    if load_architecture(str(folder)).family != "masked":
        return tiny_lms.load_stock(folder)
    return transformers.AutoModelForMaskedLM.from_pretrained(folder).eval()


def logits(model):
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(input_ids=IDS, **decoder).logits


def plain_trace(config):
    """Stock peft on the stock model, from the same starting values."""
    spec = build_run_spec(config)
    method, adapter = spec.method, config.model.adapter
    start = base_meta_model(config, method, base_files(config.model)).weights
    layers = [
        name.removeprefix("model.").partition(".lora_A")[0] for name in start.shapes if ".lora_A" in name
    ]
    transposed = method.architecture.config.model_type == "gpt2"
    settings = peft.LoraConfig(
        r=adapter.rank, lora_alpha=adapter.alpha, target_modules=layers, fan_in_fan_out=transposed
    )
    model = peft.get_peft_model(stock(config.model.name), settings).base_model.model.eval()
    parameters = {f"model.{name}": p for name, p in model.named_parameters() if p.requires_grad}
    parameters |= {f"heads.{name}.weight": head.weight for name, head in method.heads().items()}
    for name, parameter in parameters.items():
        parameter.data = read_whole(start, name).clone()

    def step_loss(step):
        examples = [spec.train[index] for index in spec.order.examples(step)]
        if config.method.name == "cmlm":
            return plain.step_loss(model, parameters["heads.length.weight"], spec, step)
        return tiny_lms.stock_loss(
            model, examples, kl_weight=method.settings.kl_weight, base=stock(config.model.name)
        )

    return train_plainly(parameters, step_loss, [spec.schedule.rate(step) for step in (1, 2)], config.train)


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    """The overrides for sft on a tiny causal or seq2seq model."""
    return cache(
        lambda kind: [
            "method.name=sft",
            f"model.name={tiny_lms.save_lm(tmp_path_factory.mktemp(kind), kind)}",
        ]
    )


@pytest.fixture(scope="module")
def run(make_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora") / "run"
    train_here(make_config(folder, *LORA, "train.lr=0.1"))
    return folder


def test_two_ranks_with_gradient_checkpointing_equal_plain_peft(make_config, masked_model, lm, tmp_path):
    common = (*LORA, "train.gradient_checkpointing=true", "train.micro_batch_tokens=50")
    variants = [
        [],
        [f"model.name={masked_model('modernbert')}", "model.adapter.targets=all-linear"],
        [*lm("llama"), "method.kl_weight=0.5"],
        [*lm("gpt2"), "model.adapter.targets=all-linear"],
        [*lm("flan"), "model.adapter.targets=all-linear"],
    ]
    configs = [
        make_config(tmp_path / str(index), *common, *variant) for index, variant in enumerate(variants)
    ]
    train_each(configs, ranks=2)
    for config in configs:
        assert_run_matches(config.output, plain_trace(config))


@pytest.mark.parametrize("model_type", tiny.MASKED_TYPES)
def test_a_new_adapter_is_on_attention_and_changes_nothing(make_config, masked_model, tmp_path, model_type):
    config = make_config(tmp_path, *LORA, "method.name=diffusion", f"model.name={masked_model(model_type)}")
    meta_model = base_meta_model(config, build_run_spec(config).method, base_files(config.model))
    trained = [name for name, weight in meta_model.network.model.named_parameters() if weight.requires_grad]
    assert all(re.search(r"\.(attention|attn)\.(self\.)?(q|v|Wqkv)\w*\.lora_", name) for name in trained)
    assert len(trained) == 2 * 2 * (1 if "qkv" in trained[0] else 2)  # layers × factors × matrices
    network = meta_model.replica(torch.device("cpu"), torch.float32)
    torch.testing.assert_close(logits(network.model), logits(stock(config.model.name)))


def test_a_checkpoint_holds_no_frozen_weight(run):
    factors = {
        f"model.roberta.encoder.layer.{layer}.attention.self.{target}.lora_{side}.default.weight"
        for layer in (0, 1)
        for target in ("query", "value")
        for side in "AB"
    }
    assert saved_tensors(run).keys() == {*factors, "heads.length.weight"}


def test_peft_dstrain_and_the_merged_export_agree(run, masked_model, tmp_path):
    expected = logits(peft.PeftModel.from_pretrained(stock(masked_model()), run / "model"))
    merged = dstrain.export(run, tmp_path / "merged", merge=True)
    assert not torch.allclose(expected, logits(stock(masked_model())), atol=1e-3)
    assert (
        load_file(merged / "model.safetensors").keys()
        == load_file(masked_model() / "model.safetensors").keys()
    )
    torch.testing.assert_close(logits(peft.AutoPeftModel.from_pretrained(run / "model")), expected)
    torch.testing.assert_close(logits(stock(merged)), expected)
    torch.testing.assert_close(logits(dstrain.load(run / "model").network.model), expected)
    assert dstrain.load(merged).generate("eins zwei") == dstrain.load(run).generate("eins zwei")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "flan"])
def test_exports_of_causal_and_seq2seq_models_agree(make_config, lm, tmp_path, kind):
    config = make_config(
        tmp_path / "run", *LORA, *lm(kind), "train.lr=0.1", "model.adapter.targets=all-linear"
    )
    adapter = train_here(config).model
    merged = dstrain.export(config.output, tmp_path / "merged", merge=True)
    auto = peft.AutoPeftModelForSeq2SeqLM if kind in tiny_lms.SEQ2SEQ else peft.AutoPeftModelForCausalLM
    expected = logits(auto.from_pretrained(adapter))
    assert not torch.allclose(expected, logits(stock(config.model.name)), atol=1e-3)
    for model in (stock(merged), dstrain.load(adapter).network.model):
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)
    scores = [
        dstrain.evaluate(
            folder, config.data.train[0], ["loss", "chrf"], limit=3, shots=1, decoding={"max_new_tokens": 4}
        )
        for folder in (adapter, merged)
    ]
    assert scores[0] == pytest.approx(scores[1])


def test_a_resumed_run_equals_an_unbroken_one(make_config, tmp_path):
    overrides = (*LORA, "train.precision=bf16", "model.adapter.dropout=0.2", "model.trim_vocab=true")
    train_here(make_config(tmp_path / "whole", *overrides))
    train_here(make_config(tmp_path / "broken", *overrides, "train.stop_after=1"))
    train_here(make_config(tmp_path / "broken", *overrides))
    torch.testing.assert_close(
        *(saved_tensors(tmp_path / name) for name in ("whole", "broken")), rtol=0, atol=0
    )


@pytest.mark.parametrize("start", ["adapter", "merged"])
@pytest.mark.parametrize("with_adapter", [True, False])
def test_training_starts_from_an_earlier_export(run, make_config, tmp_path, start, with_adapter):
    source = dstrain.export(run, tmp_path / "start", merge=start == "merged")
    overrides = [f"model.name={source}", "train.lr=0", *([] if with_adapter else ["model.adapter=null"])]
    outcome = train_here(make_config(tmp_path / "next", *LORA, *overrides))
    before, after = dstrain.load(run).network, dstrain.load(outcome.model).network
    torch.testing.assert_close(after.state_dict(), before.state_dict())
    if with_adapter:  # an adapter goes on as itself, and a merged model gets a new one
        assert saved_tensors(tmp_path / "next")[FACTOR].any() == (start == "adapter")


def test_the_advice_for_continuing_an_adapter_works(run, make_config, tmp_path):
    config = make_config(tmp_path, *LORA, f"model.name={run / 'model'}", "model.adapter.rank=4")
    with pytest.raises(UserError, match="other settings") as refusal:
        train_here(config)
    advice = str(refusal.value).partition("set model.adapter=")[2].partition(". For")[0]
    assert train_here(config, f"model.adapter={advice}").model


def test_an_adapter_on_a_random_base_is_exported_folded_in(make_config, tmp_path):
    outcome = train_here(make_config(tmp_path, *LORA, "model.init=random"))
    assert (tmp_path / "model" / "model.safetensors").exists()
    assert dstrain.load(outcome.model).generate("eins")


def test_an_adapter_that_peft_wrote_loads(masked_model, tmp_path):
    settings = peft.LoraConfig(r=2, target_modules=["key", "dense"], use_rslora=True, init_lora_weights=False)
    model = peft.get_peft_model(stock(masked_model()), settings).eval()
    model.save_pretrained(tmp_path)
    loaded = dstrain.load(tmp_path)
    torch.testing.assert_close(logits(loaded.network.model), logits(model), atol=1e-4, rtol=1e-4)
    assert loaded.generate("eins", length=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True, and dstrain reads only plain LoRA"),
        ({"peft_type": "IA3"}, "peft_type=IA3"),
        ({"r": 4}, "does not fit"),
        ({"base_model_name_or_path": "/no/such/model"}, "change base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "does not name its base model"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused(run, tmp_path, change, message):
    path = shutil.copytree(run / "model", tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        dstrain.load(path.parent)


def test_an_unknown_target_gets_a_suggestion(make_config, tmp_path):
    with pytest.raises(UserError, match=r"no inner linear layer 'qeury'\. Did you mean 'query'"):
        train_here(make_config(tmp_path, *LORA, "model.adapter.targets=[value, qeury]"))
