"""Tiny folders in the formats of released diffusion checkpoints, with their keys, files and templates."""

import json
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests import tiny

KINDS = ("llada", "dream", "sdar", "a2d-mdlm", "a2d-bd3lm", "modernbert-chat")
POSITIONS = 256
SPARE_ROWS = 5

REMOTE_CODE = """\
import pathlib

pathlib.Path({marker!r}).touch()
raise RuntimeError("remote code ran")
"""

# Like the real one, it opens another assistant turn even if no generation prompt is asked for.
LLADA_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n{{ turn.content | trim }}<|eot_id|>"
    "{% endfor %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
)
_CHATML_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
QWEN2_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe helpful.<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
) + _CHATML_PROMPT
# Only an assistant turn that ends the conversation has a thinking section.
QWEN3_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.role == 'assistant' and loop.last %}<think>\n\n</think>\n\n{% endif %}"
    "{{ turn.content }}<|im_end|>\n{% endfor %}"
    + _CHATML_PROMPT
    + "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
MODERNBERT_TEMPLATE = (
    "{% for turn in messages %}"
    "{% if turn.role == 'system' %}[SYS]\n{{ turn.content | trim }}\n[/SYS]\n\n"
    "{% elif turn.role == 'user' %}[Question]\n{{ turn.content | trim }}\n[/Question]\n\n"
    "{% else %}[Answer]\n{{ turn.content | trim }}\n[/Answer]\n\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[Answer]\n{% endif %}"
)


class Released(NamedTuple):
    folder: Any
    stock: Any
    """The stock model with the same weights. A decoder is causal unless it is given a 4D mask."""
    tokenizer: Any
    """The stock tokenizer with the same vocabulary and chat template."""


def save_released(folder, kind, **settings):
    """Write a tiny checkpoint of one of `KINDS`. `settings` go into its config.json, and into no weights."""
    folder.mkdir(parents=True, exist_ok=True)
    stock, tokenizer, values = _WRITERS[kind](folder)
    write_json(folder / "config.json", values | settings)
    modules = [target.partition(".")[0] for target in values.get("auto_map", {}).values()]
    for module in {*modules, "modeling_remote", "tokenization_dream", "tokenization_qwen2"}:
        (folder / f"{module}.py").write_text(REMOTE_CODE.format(marker=str(folder / "imported")))
    return Released(folder, stock, tokenizer)


def write_json(path, values):
    path.write_text(json.dumps(values))


def save_llada(folder, tied=False, shards=2, key_value_heads=4):
    """Write LLaDA's weights and tokenizer, and return the stock model, the tokenizer and LLaDA's config."""
    special = ["<|startoftext|>", "<|endoftext|>", "<|mdm_mask|>"]
    special += ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    roles = {"bos_token": special[0], "eos_token": special[1], "pad_token": special[1]}  # and no mask_token
    tokenizer = _fast_tokenizer(special, LLADA_TEMPLATE, roles)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    _write_tokenizer_config(folder, tokenizer, tokenizer_class="PreTrainedTokenizerFast", **roles)

    rows, eos = len(tokenizer) + SPARE_ROWS, tokenizer.eos_token_id
    settings = _sizes(tokenizer) | {"num_key_value_heads": key_value_heads, "tie_word_embeddings": tied}
    stock = _random_model("llama", **settings, rope_theta=500000.0, rms_norm_eps=1e-5)
    _write_shards(folder, {_llada_name(name): weight for name, weight in _weights(stock).items()}, shards)
    off = ["alibi", "attention_layer_norm", "bias_for_layer_norm", "flash_attention", "include_bias"]
    off += ["include_qkv_bias", "input_emb_norm", "scale_logits", "use_cache"]
    values = dict.fromkeys(off, False) | _remote("llada", "LLaDAConfig", "LLaDAModelLM") | {
        "activation_type": "silu", "alibi_bias_max": 8.0, "attention_dropout": 0.0,
        "attention_layer_norm_with_affine": True, "block_group_size": 1, "block_type": "llama", "d_model": 16,
        "embedding_dropout": 0.0, "embedding_size": rows, "eos_token_id": eos, "init_cutoff_factor": None,
        "init_device": "meta", "init_fn": "mitchell", "init_std": 0.02, "layer_norm_type": "rms",
        "layer_norm_with_affine": True, "mask_token_id": tokenizer.convert_tokens_to_ids("<|mdm_mask|>"),
        "max_sequence_length": POSITIONS, "mlp_hidden_size": 22, "mlp_ratio": 4, "model_type": "llada",
        "multi_query_attention": None, "n_heads": 4, "n_kv_heads": key_value_heads, "n_layers": 2,
        "pad_token_id": eos, "precision": "amp_bf16", "residual_dropout": 0.0, "rms_norm_eps": 1e-5,
        "rope": True, "rope_full_precision": True, "rope_theta": 500000.0, "transformers_version": "4.46.3",
        "vocab_size": rows, "weight_tying": tied,
    }  # fmt: skip
    return stock, tokenizer, values


def _llada_name(name):
    parts = {
        "model.embed_tokens": "wte", "model.norm": "ln_f", "lm_head": "ff_out", "model.layers": "blocks",
        "input_layernorm": "attn_norm", "post_attention_layernorm": "ff_norm", "o_proj": "attn_out",
        "gate_proj": "ff_proj", "down_proj": "ff_out", "self_attn.": "", "mlp.": "",
    }  # fmt: skip
    for llama, llada in parts.items():
        name = name.replace(llama, llada)
    return f"model.transformer.{name}"


def _save_dream(folder):
    tokenizer = _qwen_tokenizer(["<|beginoftext|>", "<|mask|>"], QWEN2_TEMPLATE, bos_token="<|beginoftext|>")
    _write_slow_tokenizer(folder, tokenizer, "tokenization_dream.DreamTokenizer")
    stock, values = _save_qwen(folder, "qwen2", tokenizer)
    values |= _remote("dream", "DreamConfig", "DreamModel")
    values |= {"model_type": "Dream", "mask_token_id": tokenizer.mask_token_id}
    return stock, tokenizer, values | {"pad_token_id": tokenizer.pad_token_id}


def _save_sdar(folder):
    """Like the first of SDAR's configs, this one has neither `block_size` nor `mask_token_id`."""
    tokenizer = _qwen_tokenizer(["<|MASK|>"], QWEN3_TEMPLATE)
    _write_slow_tokenizer(folder, tokenizer, "tokenization_qwen2.Qwen2Tokenizer")
    stock, values = _save_qwen(folder, "qwen3", tokenizer, head_dim=8, attention_bias=False)
    values |= _remote("sdar", "SDARConfig", "SDARForCausalLM")
    values |= dict.fromkeys(["debug", "micro_forward", "skip_checkpoint", "use_deepep"], False)
    values |= {"attn_implementation": "flex_attention", "ep_size": 1, "fuse_cross_entropy": True}
    return stock, tokenizer, values | {"model_type": "sdar"}


def _save_a2d(folder, objective):
    tokenizer = _qwen_tokenizer(["<|mask|>"], QWEN3_TEMPLATE, eos_token="<|im_end|>")
    tokenizer.save_pretrained(folder)
    stock, values = _save_qwen(folder, "qwen3", tokenizer, head_dim=8, tie_word_embeddings=True)
    values |= _remote("qwen3", "A2DQwen3Config", "A2DQwen3LMHeadModel")
    values |= {"model_type": "a2d-qwen3", "layer_types": ["full_attention"] * 2}
    return stock, tokenizer, values | {"_name_or_path": f"dllm-hub/Tiny-diffusion-{objective}-v0.1"}


def _save_modernbert_chat(folder):
    """dllm makes the pad token the tokenizer's BOS and EOS."""
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
    padded = {"bos_token": "[PAD]", "eos_token": "[PAD]"}
    tokenizer = _fast_tokenizer(list(roles.values()), MODERNBERT_TEMPLATE, roles | padded)
    cls, sep, pad = tokenizer.convert_tokens_to_ids(["[CLS]", "[SEP]", "[PAD]"])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", cls), ("[SEP]", sep)]
    )
    tokenizer.save_pretrained(folder)
    ids = {"cls_token_id": cls, "sep_token_id": sep}
    ids |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], pad)
    stock = _random_model("modernbert", **_sizes(tokenizer), **ids, local_attention=6)
    stock.save_pretrained(folder)
    return stock, tokenizer, json.loads((folder / "config.json").read_text())


_WRITERS = {
    "llada": save_llada,
    "dream": _save_dream,
    "sdar": _save_sdar,
    "a2d-mdlm": lambda folder: _save_a2d(folder, "mdlm"),
    "a2d-bd3lm": lambda folder: _save_a2d(folder, "bd3lm"),
    "modernbert-chat": _save_modernbert_chat,
}


def _save_qwen(folder, model_type, tokenizer, **settings):
    """Write the weights, and return the model and its config as transformers 4 spelt it."""
    values = _sizes(tokenizer) | {
        "attention_dropout": 0.0, "bos_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id, "hidden_act": "silu", "initializer_range": 0.02,
        "max_window_layers": 2, "num_key_value_heads": 2, "rms_norm_eps": 1e-6, "rope_scaling": None,
        "rope_theta": 1000000, "sliding_window": None, "tie_word_embeddings": False, "use_cache": False,
        "use_sliding_window": False, **settings,
    }  # fmt: skip
    stock = _random_model(model_type, **values)
    _write_shards(folder, _weights(stock), 1)
    return stock, values | {"torch_dtype": "bfloat16", "transformers_version": "4.52.4"}


def _remote(module, config_class, model_class):
    classes = {"AutoConfig": f"configuration_{module}.{config_class}"}
    classes |= {"AutoModel": f"modeling_{module}.{model_class}"}
    return {"architectures": [model_class], "auto_map": classes}


def _sizes(tokenizer):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 22}
    return sizes | {"vocab_size": len(tokenizer) + SPARE_ROWS, "max_position_embeddings": POSITIONS}


def _random_model(model_type, **settings):
    """Norms and biases are random too, so that a weight in the wrong place shows."""
    torch.manual_seed(0)
    auto = (
        transformers.AutoModelForMaskedLM if model_type == "modernbert" else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return model.eval().requires_grad_(True)


def _weights(model):
    """A tied head is left out, as in the released files."""
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def _write_shards(folder, weights, count):
    if count == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    files = [f"model-{number + 1:05d}-of-{count:05d}.safetensors" for number in range(count)]
    weight_map = {name: files[place % count] for place, name in enumerate(weights)}
    for file in files:
        save_file({name: weights[name] for name in weights if weight_map[name] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def _byte_pairs():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    words = [*tiny.WORDS, *tiny.WORDS.values(), "system", "user", "assistant", "Question", "Answer"]
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    # Qwen2's own rule keeps digits apart, whatever the merges say.
    backend.train_from_iterator([*words, *(f" {word}" for word in words), "12", "\n\n"], trainer)
    return backend


def _fast_tokenizer(special, template, roles):
    backend = _byte_pairs()
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **roles)


def _qwen_tokenizer(own_tokens, template, **roles):
    """The last of `own_tokens` is the mask."""
    model = json.loads(_byte_pairs().to_str())["model"]
    tokenizer = transformers.Qwen2Tokenizer(
        model["vocab"], list(map(tuple, model["merges"])), unk_token=None, chat_template=template
    )
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    tokenizer.add_tokens(own_tokens, special_tokens=True)
    tokenizer.add_special_tokens({"mask_token": own_tokens[-1], **roles})
    return tokenizer


def _write_slow_tokenizer(folder, tokenizer, remote_class):
    """Write vocab.json and merges.txt but no tokenizer.json, under a config that names remote code."""
    tokenizer.backend_tokenizer.model.save(str(folder))
    write_json(folder / "added_tokens.json", tokenizer.get_added_vocab())
    roles = {role: getattr(tokenizer, role) for role in ("bos_token", "eos_token", "mask_token", "pad_token")}
    _write_tokenizer_config(
        folder,
        tokenizer,
        **roles,
        add_bos_token=False,
        add_prefix_space=False,
        additional_special_tokens=["<|im_start|>", "<|im_end|>", tokenizer.mask_token],
        auto_map={"AutoTokenizer": [remote_class, None]},
        errors="replace",
        split_special_tokens=False,
        tokenizer_class=remote_class.partition(".")[2],
        unk_token=None,
    )


def _write_tokenizer_config(folder, tokenizer, **settings):
    added = {key: token.__getstate__() for key, token in tokenizer.added_tokens_decoder.items()}
    for token in added.values():
        token["special"] &= token["content"] != "<|MASK|>"  # as in SDAR's file
    values = {"added_tokens_decoder": added, "chat_template": tokenizer.chat_template}
    write_json(folder / "tokenizer_config.json", values | {"clean_up_tokenization_spaces": False} | settings)
