"""LLaDA is a Llama under other names: translate its config's keys and its weights' names."""

import re
from collections.abc import Mapping
from typing import Any

REQUIRED_KEYS = (
    *("block_type", "layer_norm_type", "activation_type", "rope", "weight_tying"),
    *("d_model", "n_layers", "n_heads", "vocab_size", "max_sequence_length"),
)

_OFF = (
    *("include_bias", "include_qkv_bias", "bias_for_layer_norm", "alibi", "rope_scaling", "scale_logits"),
    *("input_emb_norm", "attention_layer_norm", "clip_qkv", "embedding_dropout", "residual_dropout"),
)
LLAMA_VARIANT = {
    "block_type": "llama",
    "layer_norm_type": "rms",
    "layer_norm_with_affine": True,
    "activation_type": "silu",
    "rope": True,
    "block_group_size": 1,
    **dict.fromkeys(_OFF, False),
}
"""The settings with which LLaDA's code computes what Llama's does."""

_OUTER_MODULES = {"wte": "model.embed_tokens", "ln_f": "model.norm", "ff_out": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ff_norm": "post_attention_layernorm",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
}
_WEIGHT = re.compile(r"model\.transformer\.(?:blocks\.(\d+)\.)?(\w+)\.weight")


def llama_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return Llama's settings for a LLaDA config. A key that may be left out has LLaDA's own default."""
    width, heads = values["d_model"], values["n_heads"]
    shared_heads = 1 if values.get("multi_query_attention") else heads
    return {
        "hidden_size": width,
        "num_hidden_layers": values["n_layers"],
        "num_attention_heads": heads,
        "num_key_value_heads": values.get("n_kv_heads") or shared_heads,
        "intermediate_size": values.get("mlp_hidden_size") or values.get("mlp_ratio", 4) * width,
        "vocab_size": values.get("embedding_size") or values["vocab_size"],
        "max_position_embeddings": values["max_sequence_length"],
        "tie_word_embeddings": values["weight_tying"],
        "rope_theta": values.get("rope_theta", 10000.0),
        "rms_norm_eps": values.get("rms_norm_eps", 1e-5),
        "bos_token_id": values.get("bos_token_id"),
        "eos_token_id": values.get("eos_token_id"),
        # Llama would never train the pad token's embedding, and LLaDA pads with its end token.
        "pad_token_id": None,
    }


def llama_weight_name(name: str) -> str:
    """Return Llama's name for one of LLaDA's weights. Any other name stays as it is."""
    if not (found := _WEIGHT.fullmatch(name)):
        return name
    layer, module = found.groups()
    prefix, modules = ("", _OUTER_MODULES) if layer is None else (f"model.layers.{layer}.", _LAYER_MODULES)
    return f"{prefix}{modules[module]}.weight" if module in modules else name
