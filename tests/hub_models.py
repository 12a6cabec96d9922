"""Tiny models in the layouts that the Hub has: mixtures of experts, multimodal and quantised."""

import json

import safetensors.torch
import torch
import transformers

from dstrain.config.loading import load_config
from tests import tiny, tiny_lms
from tests.launching import train_here
from tests.loading import untrained

IDS = torch.tensor([[0, 11, 12, 13, 40, 41, 2]])

EXPERTS = {
    "mixtral": {"num_local_experts": 11},  # so that their names' order is not their numbers'
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "deepseek_v3": {
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "n_group": 1},
        **{"topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4, "kv_lora_rank": 8},
        **{"q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4},
    },
    "gpt_oss": {
        **{"hidden_size": 32, "intermediate_size": 64, "head_dim": 8},
        **{"num_local_experts": 3, "num_experts_per_tok": 2},
    },
}

_PICTURES = {"image_size": 28, "patch_size": 14}
_QWEN_VISION = {"depth": 1, "num_heads": 2, "out_hidden_size": 16}
_THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
MULTIMODAL = {
    "gemma3": ({}, _PICTURES),
    "mistral3": ({"model_type": "mistral"}, _PICTURES | {"model_type": "pixtral"}),
    "llama4": (
        {"num_local_experts": 2, "intermediate_size_mlp": 24},
        _PICTURES | {"projector_input_dim": 8, "projector_output_dim": 8, "vision_output_dim": 8},
    ),
    "mllama": (
        {"num_hidden_layers": 3, "cross_attention_layers": [1]},
        _PICTURES | {"attention_heads": 2, "num_global_layers": 1, "vision_output_dim": 8},
    ),
    "qwen3_5": ({"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}, _QWEN_VISION),
    "qwen3_vl_moe": (
        _THREE_AXES | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
        _QWEN_VISION | {"deepstack_visual_indexes": []},
    ),
}
"""For each type, what its text model and its vision tower need."""


def save(folder, kind, **settings):
    return tiny_lms.save_lm(folder, kind, **EXPERTS.get(kind, {}) | settings)


def save_multimodal(folder, kind, **settings):
    tokenizer = tiny_lms.make_byte_tokenizer()
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    text = sizes | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 8}
    text |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    own_text, own_vision = MULTIMODAL[kind]
    config = transformers.AutoConfig.for_model(
        kind, text_config=text | own_text, vision_config=sizes | own_vision, **settings
    )
    return tiny.save_model(folder, transformers.AutoModelForImageTextToText, config, tokenizer)


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def tuned(make_config, output, model, *overrides):
    """Train one step of `sft`, and return the export."""
    train_here(make_config(output, f"model.name={model}", "method.name=sft", "train.steps=1", *overrides))
    return output / "model"


def stored(folder):
    """The tensors in a folder's files."""
    files = sorted(folder.glob("model*.safetensors"))
    return {name: one for path in files for name, one in safetensors.torch.load(path.read_bytes()).items()}


def store(folder, tensors):
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def loaded(folder, *overrides):
    """The transformers model as a run of `sft` would start from it."""
    values = {"output": "unused", "model": {"name": str(folder)}, "data": {"train": "unused.jsonl"}}
    return untrained(load_config(values, ["method.name=sft", *overrides]))[1].model


def stock(folder, auto_class=transformers.AutoModelForCausalLM, **options):
    """The model in plain transformers, which must find every weight and no other."""
    model, report = auto_class.from_pretrained(
        folder, **{"dtype": torch.float32, "output_loading_info": True} | options
    )
    assert not any(report.values()), report
    return model.eval()


def assert_same_weights(model, expected, tolerance=0.0):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)


def by_its_card(folder):
    """Load an export by running the code that its README gives for those without dstrain."""
    code = (folder / "README.md").read_text().rpartition("```python\n")[2].partition("```")[0]
    names = {}
    exec(code.replace("PATH", str(folder)), names)
    return names["model"].eval()
