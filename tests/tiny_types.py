"""A tiny model of any type in transformers, made by shrinking the type's default config.

Windows, chunks and the lengths at which positions are rescaled shrink too, so that a short example outgrows
them.
"""

import dataclasses
import re

import torch
import transformers

from tests import tiny, tiny_lms

AUTO_CLASSES = {
    "causal": transformers.AutoModelForCausalLM,
    "masked": transformers.AutoModelForMaskedLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
}
WIDTH, LAYERS, HEADS, POSITIONS = 32, 2, 4, 160
MOST_PARAMETERS = 30_000_000
WHOLE = ("emu3", "llama4", "mllama", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_exp", "qwen4_moe")
"""Saved with their vision towers, as on the Hub, though the causal class is the text model alone."""

SIZES = {
    r"hidden_size|d_model|n_embd|emb_dim|dim|embedding_(size|dim)|word_embed_proj_dim|lru_width": WIDTH,
    r"(cross_attention|encoder|attention|pooler|true)_hidden_size|(in|out)put_embedding_size": WIDTH,
    r"hidden_size_global|adapter_(in|out)(_dim|put_size)|audio_hidden_size": WIDTH,
    r"ple_embed_dim|prediction_head_size|d_latents|input_size": WIDTH,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|hidden_dim|feed_forward_size": 24,
    r"(.*_)?(num|n)_(hidden_|en?coder_|decoder_)?layers?|.*coder_layers": LAYERS,
    r"num_blocks|depth|num_global_layers|num_layers_per_stack": LAYERS,
    r".*attention_heads|n_heads?|num_heads|index(er)?_(n|num)_heads|linear_num_.*heads": HEADS,
    r".*num_key_value_heads|num_kv_heads|kv_n_heads|num_query_groups": 2,
    r".*head_dim|d_head|d_kv|dim_head|attention_head_size|kv_channels": 8,
    r"rotary_dim|qk_rope_head_dim": 4,
    r"qk_head_dim": 12,
    r"v_head_dim": 6,
    r".*_(low)?rank|hidden_size_per_layer_input|router_hidden_size|.*_embed_dim|entity_emb_size": 8,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group": 1,
    r"first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r"(mamba_d_|ssm_)?state(_size)?|(mamba_)?chunk_size": 8,
    r"max_(.*coder_)?position_embeddings|n_positions|n_ctx|max_seq_len|context_length": POSITIONS,
    r"max_(source|target)_positions": POSITIONS,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|attention_chunk_size|local_attention": 6,
    r"floor_scale|log_scaling_n_floor|original_max_position_embeddings|index_topk": 12,
    r"(entity|shape|pronunciation|audio|char|unit|t2u)_vocab_size|ngram_vocab_size_base": 64,
    r"encoder_hash_byte_group_vocab": 64,
}
"""For a config's keys, by regular expression, their tiny values. A later line overrules an earlier one."""
SCALES = {"logit_scale": 0.5, "logits_scaling": 2.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.7}
SCALES |= {"final_logit_softcapping": 1.5, "attn_logit_softcapping": 0.05}
"""So that to leave one out shows."""

_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_SHARED_BLOCKS = {
    "num_hidden_layers": 3,
    "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
    "attention_hidden_size": 2 * WIDTH,
    "attention_head_dim": 16,
}
_DOTS3 = {"head_dim": 12}
_NEMOTRON_H = {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]}
_NEMOTRON_H |= {"mamba_num_heads": 8}
_GEMMA3N = {"num_kv_shared_layers": 0}
SETTINGS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dory": {"initializer_range": 0.5, "n_input_layers": 1, "n_output_layers": 0},
    "dots1": _EXPERTS | _WINDOWS,
    "dots3_note": {"text_config": _DOTS3},
    "dots3_note_text": _DOTS3,
    "emu3": {"vq_config": {"base_channels": 32, "channel_multiplier": [1]}, "vocabulary_map": {}},
    "esm": {"pad_token_id": 1},
    "esmc": {"num_key_value_heads": HEADS},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 2 * WIDTH},
    "gemma3n": {"text_config": _GEMMA3N},
    "gemma3n_text": _GEMMA3N,
    "gemma4_text": {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "moe_intermediate_size": 24}
    | {"num_experts": 4, "top_k_experts": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": None},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_layers": [1], "mlp_only_layers": [0], "index_num_heads": 2},
    "laguna": _WINDOWS,
    "led": {"attention_window": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longformer": {"attention_window": 8},
    "mamba2": {"num_heads": 8},
    "mellum": _WINDOWS,
    "ministral": {"head_dim": 8},
    "ministral3": {"sliding_window": 6},
    "mixtral": {"sliding_window": 6},
    "mllama": {"text_config": {"num_hidden_layers": 3, "cross_attention_layers": [1]}},
    "nemo_speechlm": {"text_config": _NEMOTRON_H},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": _NEMOTRON_H,
    "neomme": {"head_dim": 16},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2, "moe_token_dropout": 0.0},
    "qwen3_moe": {"sliding_window": 6, "use_sliding_window": True},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"attn_layers": ["local", "local"], "axial_pos_embds": False},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCKS,
    "zamba2": _SHARED_BLOCKS,
    "zaya": {"num_experts_per_tok": 1},
}
"""What a type needs beyond `SIZES`. A dict under a sub-config's key goes to that sub-config."""


def save_tiny(folder, model_type, family="causal", **settings):
    """Save a tiny model of the type, with a tokenizer, as `save_pretrained` does by default."""
    tokenizer = tiny_lms.make_byte_tokenizer() if family == "causal" else tiny.make_tokenizer()
    config = tiny_config(model_type, family, len(tokenizer), settings)
    auto_class = transformers.AutoModelForImageTextToText if model_type in WHOLE else AUTO_CLASSES[family]
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    return tiny.save_model(folder, auto_class, config, tokenizer)


def tiny_config(model_type, family, rows, settings):
    default = transformers.AutoConfig.for_model(model_type)
    fixed = {"is_decoder": True} if family == "causal" and hasattr(default, "is_decoder") else {}
    if family == "seq2seq" and not default.sub_configs:  # as on the Hub, though some classes have no default
        fixed["decoder_start_token_id"] = 0
    return _shrunk(default, rows, fixed | SETTINGS.get(model_type, {}) | settings)


def _shrunk(default, rows, settings):
    """Build the config anew from tiny values, so that it derives the rest itself."""
    values, declared = {}, {field.name: field.default for field in dataclasses.fields(default)}
    for key, value in vars(default).items():
        is_derived = declared.get(key) is None
        if isinstance(value, transformers.PreTrainedConfig):
            values[key] = _shrunk(value, rows, settings.get(key, {}))
        elif key == "rope_parameters" and value and "original_max_position_embeddings" in value:
            values[key] = value | {"original_max_position_embeddings": 10, "factor": POSITIONS / 10}
        elif key not in declared:
            continue
        elif re.fullmatch(r".*token_(id|index)|(bos|eos|pad|unk|mask)_index", key) and value is not None:
            values[key] = _token_id(key, rows)
        elif re.fullmatch(r"((src|tgt|decoder|unpadded)_)?vocab_size(_per_layer_input)?", key):
            values[key] = rows
        elif (size := _tiny_size(key)) and type(value) is int and value > 0:
            values[key] = size
        elif key in SCALES and value:
            values[key] = SCALES[key]
        elif isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None):
            if all(isinstance(kind, str) for kind in value):  # a layer of each kind
                values[key] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
            elif not is_derived:
                values[key] = value[:LAYERS]
    if "kv_lora_rank" in values:  # latent attention has no grouped heads, and rotates a part of each head
        values |= {
            key: size for key, size in (("num_key_value_heads", HEADS), ("head_dim", 4)) if key in values
        }
    if getattr(default, "is_heterogeneous", False) and "kv_lora_rank" in values:
        values["per_layer_config"] = {}
    own = {key: value for key, value in settings.items() if not hasattr(values.get(key), "model_type")}
    return type(default)(**values | own)


def _tiny_size(key):
    return next((size for pattern, size in reversed(SIZES.items()) if re.fullmatch(pattern, key)), None)


def _token_id(key, rows):
    """The tiny tokenizers' ids. Tokens that stand for pictures and the like get a row that no text uses."""
    return {"bos": 0, "cls": 0, "pad": 1, "eos": 2, "sep": 2, "decoder": 0}.get(key.split("_")[0], 3)
