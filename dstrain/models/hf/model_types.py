"""The table of model types: all that dstrain knows about one `config.model_type`, in one row.

A causal or seq2seq type without a row still trains, on the plain path: padded batches and whole logits.
A masked LM needs a row. The tests compare every row with transformers' own forward pass.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor

from dstrain.models.encoder_steps import DebertaSteps, ElectraSteps, EncoderSteps, EsmSteps, ModernBertSteps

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


def _deberta_head(model: Any, hidden: Tensor) -> Tensor:
    head = model.cls.predictions.transform if model.legacy else model.lm_predictions.lm_head
    return head.LayerNorm(head.transform_act_fn(head.dense(hidden)))


_CAUSAL = ModelType("causal")
_ROBERTA = ModelType(
    "masked",
    head=lambda model, hidden: model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden))),
    residual_in_attention=True,
    positions_follow_pad=True,
)

MODEL_TYPES = {
    "bert": ModelType(
        "masked", lambda model, hidden: model.cls.predictions.transform(hidden), residual_in_attention=True
    ),
    "camembert": replace(_ROBERTA, lora_targets=("query", "value")),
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
    "esm": replace(
        _ROBERTA,
        final_norm="encoder.emb_layer_norm_after",
        steps=EsmSteps,
        output_weights=lambda model: (model.lm_head.decoder.weight, model.lm_head.bias),
        unused_modules=("contact_head",),
        lora_targets=("query", "value"),
    ),
    "modernbert": ModelType(
        "masked",
        head=lambda model, hidden: model.head(hidden),
        layers="layers",
        final_norm="final_norm",
        steps=ModernBertSteps,
        lora_targets=("Wqkv",),
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "xlm-roberta-xl": replace(_ROBERTA, final_norm="encoder.LayerNorm", lora_targets=("query", "value")),
    # These heads have no bias, so to scale their input is to scale their logits.
    "cohere": ModelType("causal", lambda model, hidden: hidden * model.config.logit_scale),
    "granite": ModelType("causal", lambda model, hidden: hidden / model.config.logits_scaling),
    "gpt_neox": ModelType("causal", weight_names={"lm_head.": "embed_out."}),
    **dict.fromkeys(["gemma", "gemma2", "gemma3_text", "gpt2", "llama", "mistral", "olmo2", "opt"], _CAUSAL),
    **dict.fromkeys(["phi", "phi3", "qwen2", "qwen3", "smollm3", "starcoder2"], _CAUSAL),
    "mt5": ModelType("seq2seq", stores_untied_head=lambda config: True),
    "t5": ModelType(
        "seq2seq",
        lambda model, hidden: (
            hidden * model.model_dim**-0.5 if model.config.scale_decoder_outputs else hidden
        ),
    ),
}


def model_type_of(config: Any) -> ModelType:
    """The row for a transformers config, or the defaults."""
    return MODEL_TYPES.get(config.model_type, ModelType())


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
