"""The table of model types: all that dstrain knows about one `config.model_type`, in one row.

A causal or seq2seq type whose row names no family, or that has no row, still trains, on the plain path:
padded batches and whole logits. A masked LM needs a row. The tests compare every row with transformers' own
forward pass.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor

from dstrain.models.encoder_steps import (
    DebertaSteps,
    ElectraSteps,
    EncoderSteps,
    EsmSteps,
    ModernBertSteps,
    RotarySteps,
)

Family = Literal["masked", "causal", "seq2seq"]


@dataclass(frozen=True)
class ModelType:
    """What differs between transformers' classes. The defaults hold for a type without a row."""

    family: Family | None = None
    """The family in which packing examples is known to leave the type's logits unchanged."""
    head: Callable[[Any, Tensor], Tensor] = lambda model, hidden: hidden
    """What the model does between its last hidden states and the matrix that gives the logits."""
    layers: str = "encoder.layer"
    """Masked LMs: the path from the backbone to its list of layers."""
    final_norm: str | None = None
    """Masked LMs: the path from the backbone to a norm that follows the last layer."""
    residual_in_attention: bool = False
    """Masked LMs: `layer.attention` adds its own residual, so the last layer can drop unscored positions."""
    feed_forward_width: str = "intermediate_size"
    """Masked LMs: the config's key for that width, which the length head copies."""
    replaceable_attention: bool = True
    """Masked LMs: a method can replace the attention, as `cmlm`, block diffusion and KV caches do."""
    positions_follow_pad: bool = False
    """Position ids start at `pad_token_id + 1`, not at 0."""
    weight_names: Mapping[str, str] = field(default_factory=dict)
    """Parts of weights' names, and how files on the Hub spell them."""
    stores_untied_head: Callable[[Any], bool] = lambda config: (
        not getattr(config, "scale_decoder_outputs", True)
    )
    """Whether the files hold a head of their own, though transformers ties it to the embedding (T5 v1.1)."""
    lora_targets: tuple[str, ...] = ()
    """The linear layers that LoRA adapts by default, where peft lists none."""
    attention_output: str = (
        r"\.(SelfAttention|self_attn|self_attention|attention|attn)"
        r"\.(o|o_proj|out_proj|c_proj|Wo|(output\.)?dense)$"
    )
    """A regular expression for self-attention's last linear layer, which a bottleneck adapter follows."""
    feed_forward_output: str = (
        r"\.(DenseReluDense\.wo|mlp\.(down_proj|c_proj|dense_4h_to_h|fc2|Wo)|\d+\.(fc2|output\.dense))$"
    )
    """The same for the feed-forward block."""
    steps: type[EncoderSteps] = EncoderSteps
    """Masked LMs: how to run the embedding block and a layer."""
    output_weights: Callable[[Any], tuple[Tensor, Tensor] | None] = lambda model: None
    """Masked LMs: the matrix and the bias that give the logits, where no one module holds both."""
    unused_modules: tuple[str, ...] = ()
    """Masked LMs: the paths from the backbone to modules that the logits do not need, which stay frozen."""
    obstacle: Callable[[Any], str | None] = lambda config: None
    """Why a model with this config must take the plain path, though others of its type are packed."""
    refusal: Callable[[Any], str | None] = lambda config: None
    """Why a model with this config cannot be trained to predict the next token at all."""
    head_path: str | None = None
    """The path to the linear layer that gives the logits, where `get_output_embeddings` returns another."""
    caches: bool = True
    """Generation can use a KV cache."""
    needs_fp32: bool = False
    """The forward pass fails unless some of the trained weights are in fp32."""
    pads: bool = True
    """Plain path: padding and other examples leave an example's logits unchanged. If not, each runs alone."""
    experts_per_token: Callable[[Any], int] = lambda model: getattr(model, "num_experts_per_tok", 0)
    """Mixtures of experts: how many a token chooses, for the load-balancing loss. With 0 there is no loss."""


def _deberta_head(model: Any, hidden: Tensor) -> Tensor:
    head = model.cls.predictions.transform if model.legacy else model.lm_predictions.lm_head
    return head.LayerNorm(head.transform_act_fn(head.dense(hidden)))


def _window_in_mask(config: Any) -> str | None:
    """For a type that does not tell its attention function of its sliding window."""
    kinds, window = getattr(config, "layer_types", ["sliding_attention"]), config.sliding_window
    has_window = "sliding_attention" in kinds and window and window < config.max_position_embeddings
    return "its sliding window is only in its attention mask" if has_window else None


_SEES_AHEAD = "it attends in both directions, so it would see the tokens that it is to predict"
_CAUSAL = ModelType("causal")
# These heads have no bias, so to scale their input is to scale their logits.
_COHERE = ModelType("causal", lambda model, hidden: hidden * model.config.logit_scale)
_GRANITE = ModelType("causal", lambda model, hidden: hidden / model.config.logits_scaling)

_LIKE_LLAMA = """
    apertus apertus1p5_text arcee biogpt bitnet codegen cwm ernie4_5 exaone4 gemma gemma2 gemma3_text
    gemma4_unified_text glm glm4 gpt2 gpt_bigcode gptj helium hunyuan_v1_dense jais2 llama ministral
    ministral3 mistral nanochat olmo olmo2 olmo3 opt persimmon phi phi3 qwen2 qwen3 seed_oss smollm3
    starcoder2 vaultgemma youtu
"""
_LIKE_MIXTRAL = """
    afmoe aria_text axk1 beam deepseek_v2 deepseek_v3 dots1 ergo ernie4_5_moe exaone_moe flex_olmo flint
    glm4_moe glm4_moe_lite gpt_oss hunyuan_v1_moe hy_v3 kolibri1 laguna longcat_flash mellum mimo_v2_flash
    minicpm5_moe minimax_m2 mixtral olmoe qwen3_moe solar_open
"""
_BERT = ModelType(
    "masked", lambda model, hidden: model.cls.predictions.transform(hidden), residual_in_attention=True
)
_ROTARY = ModelType("masked", layers="layers", steps=RotarySteps, lora_targets=("q_proj", "v_proj"))
_ROBERTA = ModelType(
    "masked",
    head=lambda model, hidden: model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden))),
    residual_in_attention=True,
    positions_follow_pad=True,
)

MODEL_TYPES = {
    "bert": _BERT,
    "camembert": replace(_ROBERTA, lora_targets=("query", "value")),
    "data2vec-text": replace(_ROBERTA, lora_targets=("query", "value")),
    "deberta-v2": ModelType(  # and v3
        "masked",
        head=_deberta_head,
        steps=DebertaSteps,
        output_weights=lambda model: (
            None if model.legacy else (model.get_input_embeddings().weight, model.lm_predictions.lm_head.bias)
        ),
        replaceable_attention=False,
        # Microsoft's configs give the legacy head, and their files hold its weights under the other's names.
        weight_names={
            "cls.predictions.transform.": "lm_predictions.lm_head.",
            "cls.predictions.bias": "lm_predictions.lm_head.bias",
        },
    ),
    "distilbert": ModelType(
        "masked",
        head=lambda model, hidden: model.vocab_layer_norm(model.activation(model.vocab_transform(hidden))),
        layers="transformer.layer",
        feed_forward_width="hidden_dim",
        lora_targets=("q_lin", "v_lin"),
        attention_output=r"\.out_lin$",
        feed_forward_output=r"\.lin2$",
    ),
    "electra": ModelType(
        "masked",
        head=lambda model, hidden: model.generator_predictions(hidden),
        steps=ElectraSteps,
        residual_in_attention=True,
    ),
    "ernie": replace(_BERT, lora_targets=("query", "value")),
    "esm": replace(
        _ROBERTA,
        final_norm="encoder.emb_layer_norm_after",
        steps=EsmSteps,
        output_weights=lambda model: (model.lm_head.decoder.weight, model.lm_head.bias),
        unused_modules=("contact_head",),
        lora_targets=("query", "value"),
    ),
    "eurobert": replace(_ROTARY, final_norm="norm"),
    "gte": replace(_ROTARY, head=_ROBERTA.head),
    "jina_embeddings_v3": replace(_ROTARY, head=_ROBERTA.head),
    "modernbert": ModelType(
        "masked",
        head=lambda model, hidden: model.head(hidden),
        layers="layers",
        final_norm="final_norm",
        steps=ModernBertSteps,
        lora_targets=("Wqkv",),
    ),
    "nomic_bert": replace(_ROTARY, head=_BERT.head),
    "roberta": _ROBERTA,
    "roberta-prelayernorm": replace(_ROBERTA, final_norm="LayerNorm", lora_targets=("query", "value")),
    "xlm-roberta": _ROBERTA,
    "xlm-roberta-xl": replace(_ROBERTA, final_norm="encoder.LayerNorm", lora_targets=("query", "value")),
    **dict.fromkeys([*_LIKE_LLAMA.split(), *_LIKE_MIXTRAL.split()], _CAUSAL),
    **dict.fromkeys(["cohere", "cohere2", "cohere2_moe"], _COHERE),
    **dict.fromkeys(["granite", "granite_swa", "minicpm3"], _GRANITE),
    **dict.fromkeys(["granitemoe", "granitemoe_swa", "granitemoeshared"], _GRANITE),
    **dict.fromkeys(["phimoe", "qwen2_moe"], ModelType("causal", obstacle=_window_in_mask)),
    "gemma4_text": ModelType(
        "causal",
        obstacle=lambda config: (
            "each of its layers has embeddings of its own" if config.hidden_size_per_layer_input else None
        ),
    ),
    "hyperclovax": ModelType("causal", lambda model, hidden: hidden * model.config.logits_scaling),
    "gpt_neox": ModelType("causal", weight_names={"lm_head.": "embed_out."}),
    "mt5": ModelType("seq2seq", stores_untied_head=lambda config: True),
    "t5": ModelType(
        "seq2seq",
        lambda model, hidden: (
            hidden * model.model_dim**-0.5 if model.config.scale_decoder_outputs else hidden
        ),
    ),
    # On the plain path.
    "bert-generation": ModelType(refusal=lambda config: None if config.is_decoder else _SEES_AHEAD),
    "blt": ModelType(caches=False),
    "cpmant": ModelType(refusal=lambda config: _SEES_AHEAD),
    "doge": ModelType(pads=False, experts_per_token=lambda model: 0),
    "fsmt": ModelType(head_path="model.decoder.output_projection"),
    "inkling2_loop_text": ModelType(needs_fp32=True),
    "nllb-moe": ModelType(pads=False, experts_per_token=lambda model: 2),
    "prophetnet": ModelType(caches=False, pads=False),
    "reformer": ModelType(
        refusal=lambda config: "it trains only on fixed lengths, and runs a backward pass of its own"
    ),
    "switch_transformers": ModelType(experts_per_token=lambda model: 1),
    "xlnet": ModelType(refusal=lambda config: _SEES_AHEAD),
}


def model_type_of(config: Any) -> ModelType:
    """The row for a transformers config, or the defaults."""
    return MODEL_TYPES.get(config.model_type, ModelType())


def size_of(config: Any, key: str) -> int:
    """Return a size such as `hidden_size`, or 0. If it differs among the layers or the parts, the largest."""
    if getattr(config, "is_heterogeneous", False):
        return max(size_of(layer, key) for layer in config.per_layer_config)
    parts = [getattr(config, name, None) for name in config.sub_configs]
    if not config.sub_configs or hasattr(config, key):
        return getattr(config, key, None) or 0
    return max((size_of(part, key) for part in parts if part is not None), default=0)


def has_position_table(config: Any) -> bool:
    """Whether the model is a masked LM that learns a vector for each position, which can be interpolated."""
    is_learned = getattr(config, "position_embedding_type", None) != "rotary" and not hasattr(
        config, "rope_parameters"
    )
    return (
        model_type_of(config).family == "masked"
        and is_learned
        and getattr(config, "position_biased_input", True)
    )


def types_in(family: Family) -> list[str]:
    """The names of the types that have a row in that family."""
    return sorted(name for name, row in MODEL_TYPES.items() if row.family == family)
