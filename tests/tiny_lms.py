"""Tiny causal and seq2seq models, and what plain transformers makes of them, one example at a time."""

import json

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from dstrain.data.tokens import Role
from tests import tiny

WINDOW = {"sliding_window": 4}
MIXED_WINDOWS = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 4}

CAUSAL_SETTINGS = {
    "cohere": {"logit_scale": 0.5},
    "gemma": {"head_dim": 4},
    "gemma2": {**MIXED_WINDOWS, "attn_logit_softcapping": 0.05, "final_logit_softcapping": 1.5},
    "gemma3_text": {**MIXED_WINDOWS, "final_logit_softcapping": 1.5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {"logits_scaling": 2.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.7},
    "llama": {"tie_word_embeddings": True},
    "mistral": WINDOW,
    "mixtral": {"intermediate_size": 24, "num_local_experts": 2},
    "opt": {"ffn_dim": 22, "word_embed_proj_dim": 12},
    "phi3": WINDOW,
    "qwen2": {**MIXED_WINDOWS, "use_sliding_window": True},
    "qwen3": {"head_dim": 8},
    "starcoder2": WINDOW,
}
CAUSAL = [*sorted(CAUSAL_SETTINGS), "gpt_neox", "olmo2", "phi", "smollm3"]
"""The packed types that the methods' tests run. `tests/models/test_packed_types.py` has the others."""
SEQ2SEQ = ("t5", "flan", "mt5", "bart")


def make_byte_tokenizer(bos=True):
    """Byte-level BPE that merges across spaces and newlines, so that a token can span two roles."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    special = ["<s>", "<pad>", "</s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    words = [*tiny.WORDS, *tiny.WORDS.values()]
    backend.train_from_iterator(["eins\none"] * 9 + words + [f" {word}" for word in words], trainer)
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )


def save_lm(folder, kind, **settings):
    return _save_seq2seq(folder, kind) if kind in SEQ2SEQ else _save_causal(folder, kind, settings)


def _save_causal(folder, model_type, settings):
    tokenizer = make_byte_tokenizer()
    values = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 22}
    values |= {"vocab_size": len(tokenizer), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    values |= {"max_position_embeddings": 160, "num_key_value_heads": 2}
    if model_type in ("gpt2", "opt", "gpt_neox", "bloom"):
        del values["num_key_value_heads"]
    config = transformers.AutoConfig.for_model(
        model_type, **values | CAUSAL_SETTINGS.get(model_type, {}) | settings
    )
    return tiny.save_model(folder, transformers.AutoModelForCausalLM, config, tokenizer)


def _save_seq2seq(folder, kind):
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 2)]
    )
    values = {"vocab_size": len(tokenizer), "pad_token_id": 1, "eos_token_id": 2, "d_model": 16}
    values |= {"decoder_start_token_id": 1}
    if kind == "bart":
        for side in ("encoder", "decoder"):
            values |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 22}
        values |= {"max_position_embeddings": 160}
    else:
        values |= {"d_kv": 6, "d_ff": 22, "num_layers": 2, "num_heads": 2, "initializer_factor": 0.3}
        values |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
    if kind == "flan":
        values |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model("t5" if kind == "flan" else kind, **values)
    tiny.save_model(folder, transformers.AutoModelForSeq2SeqLM, config, tokenizer)
    if kind in ("flan", "mt5"):
        _give_own_head(folder)
    return folder


def _give_own_head(folder):
    """As the published Flan-T5 and mT5 have."""
    model = load_stock(folder)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config.pop("scale_decoder_outputs", None)
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))


def load_stock(name):
    seq2seq = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    return auto.from_pretrained(name, attn_implementation="eager", dtype=torch.float32).eval()


def stock_logits(model, example):
    """The logits for the example's tokens, and those tokens. Nothing predicts a source or a first token."""
    ids = torch.tensor(example.ids).long()
    if not model.config.is_encoder_decoder:
        return model(ids[None]).logits[0, :-1], example[1:]
    answer = torch.tensor(example.answer)
    return model(ids[~answer][None], labels=ids[answer][None]).logits[0], example[example.answer]


def stock_loss(model, examples, prompt_weight=0.0, kl_weight=0.0, base=None):
    total = divisor = 0
    for example in examples:
        logits, targets = stock_logits(model, example)
        weights = torch.tensor(np.where(targets.roles == Role.PROMPT, prompt_weight, targets.answer))
        losses = F.cross_entropy(logits, torch.tensor(targets.ids).long(), reduction="none")
        if kl_weight:
            theirs = stock_logits(base, example)[0].detach().log_softmax(1)
            divergence = F.kl_div(theirs, logits.log_softmax(1), log_target=True, reduction="none")
            losses = losses + kl_weight * divergence.sum(1)
        total, divisor = total + (weights * losses).sum(), divisor + weights.sum()
    return total / divisor
