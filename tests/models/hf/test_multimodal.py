"""The text model of a multimodal checkpoint trains alone, and gives what the whole model gives on text."""

import peft
import pytest
import torch
import transformers

import dstrain
from dstrain.models.hf.architecture import load_architecture
from dstrain.models.hf.multimodal import Multimodal
from tests import hub_models
from tests.hub_models import IDS, assert_same_weights, stock, stored, tuned

WHOLE = transformers.AutoModelForImageTextToText


def logits_of(folder):
    model = hub_models.loaded(folder)
    model.set_attn_implementation("eager")
    return model(IDS).logits


@pytest.mark.parametrize("kind", hub_models.MULTIMODAL)
def test_the_text_model_has_the_logits_of_the_whole(tmp_path, kind):
    hub_models.save_multimodal(tmp_path, kind)
    torch.testing.assert_close(logits_of(tmp_path), stock(tmp_path, WHOLE)(IDS).logits)


def test_a_vision_tower_that_cannot_be_built_is_not_needed(tmp_path, monkeypatch):
    expected = stock(hub_models.save_multimodal(tmp_path, "gemma3"), WHOLE)(IDS).logits

    def without_timm(*arguments, **options):
        raise ImportError("timm")

    monkeypatch.setattr(transformers.SiglipVisionModel, "__init__", without_timm)
    torch.testing.assert_close(logits_of(tmp_path), expected)


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_export_is_the_text_model_alone_and_says_so(tmp_path, make_config, messages, is_tied):
    base = hub_models.save_multimodal(tmp_path / "base", "mistral3", tie_word_embeddings=is_tied)
    expected = stock(base, WHOLE)(IDS).logits
    hub_models.update_json(base / "config.json", tie_word_embeddings=True)  # as Mistral Small's default is
    export = tuned(make_config, tmp_path / "run", base, "train.lr=0")
    assert "as a mistral model. Left out: vision." in messages()
    assert "only the text model" in (export / "README.md").read_text()
    model = stock(export)
    assert (type(model), model.config.tie_word_embeddings) == (transformers.MistralForCausalLM, is_tied)
    assert ("lm_head.weight" in stored(export)) != is_tied
    torch.testing.assert_close(model(IDS).logits, expected)


@pytest.mark.parametrize("kind", ["gemma3", "mistral3", "qwen3_5"])
def test_an_adapter_loads_in_peft_as_its_card_says(tmp_path, make_config, kind):
    base = hub_models.save_multimodal(tmp_path / "base", kind)
    adapter = tuned(
        make_config, tmp_path / "run", base, "model.adapter={targets: [q_proj, down_proj], tokens: 11}"
    )
    merged = stock(dstrain.export(tmp_path / "run", tmp_path / "merged", merge=True))
    assert not torch.allclose(merged(IDS).logits, stock(base, WHOLE)(IDS).logits, atol=1e-3)
    model = hub_models.by_its_card(adapter)
    assert isinstance(model, peft.PeftModel)
    torch.testing.assert_close(model(IDS).logits, merged(IDS).logits)
    automatic = peft.AutoPeftModel if kind == "mistral3" else peft.AutoPeftModelForCausalLM
    torch.testing.assert_close(automatic.from_pretrained(adapter)(IDS).logits, merged(IDS).logits)
    assert_same_weights(dstrain.load(adapter).network.model, merged, 1e-6)


def test_lora_on_a_text_model_that_lacks_layers_is_exported_merged(tmp_path, make_config):
    base = hub_models.save_multimodal(tmp_path / "base", "mllama")
    model = stock(tuned(make_config, tmp_path / "run", base, "model.adapter={rank: 2}"))
    assert (type(model), model.config.num_hidden_layers) == (transformers.LlamaForCausalLM, 2)
    foreign = peft.get_peft_model(stock(base, WHOLE), peft.LoraConfig(target_modules=["up_proj"]))
    foreign.save_pretrained(tmp_path / "foreign")
    with pytest.raises(dstrain.UserError, match="Merge it into that model with peft"):
        dstrain.load(tmp_path / "foreign")


def test_the_processors_chat_template_is_used_if_the_tokenizer_has_none(tmp_path):
    hub_models.save_multimodal(tmp_path, "mistral3")
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert load_architecture(str(tmp_path)).tokenizer.stock.chat_template == "{{ messages }}"


def test_a_model_whose_text_part_is_no_causal_lm_is_refused(tmp_path):
    config = transformers.AutoConfig.for_model("blip")
    assert Multimodal.of(config) is None
    config.save_pretrained(tmp_path)
    with pytest.raises(dstrain.UserError, match="no causal language model that is its text part"):
        hub_models.loaded(tmp_path)


def test_two_joined_text_models_are_not_called_multimodal(tmp_path):
    parts = transformers.BertConfig(), transformers.BertConfig()
    transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts).save_pretrained(tmp_path)
    with pytest.raises(dstrain.UserError, match="joins two models in an EncoderDecoderModel"):
        hub_models.loaded(tmp_path)
