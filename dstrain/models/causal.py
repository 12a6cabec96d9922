"""Decoder-only models."""

import transformers
from torch import Tensor

from dstrain.distributed.devices import to_device
from dstrain.models.attention import packed
from dstrain.models.attention.packing import Packing
from dstrain.models.autoregressive import AutoregressiveNetwork, Padded, Perturbation, Predictions, perturbing
from dstrain.models.hf.architecture import Architecture

PACKED_TYPES = (
    "cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "olmo2",
    "opt", "phi", "phi3", "qwen2", "qwen3", "smollm3", "starcoder2",
)  # fmt: skip
"""The tests compare each of these, packed, with its own forward pass on one example at a time."""


class CausalNetwork(AutoregressiveNetwork):
    auto_class = transformers.AutoModelForCausalLM

    @classmethod
    def obstacle(cls, architecture: Architecture) -> str | None:
        config = architecture.config
        if config.model_type not in PACKED_TYPES:
            return f"packing has not been shown to leave a {config.model_type} model's results unchanged"
        if getattr(config, "use_bidirectional_attention", False):
            return "its attention is not causal"
        return None

    @classmethod
    def attention_for(cls, architecture: Architecture) -> str | None:
        return None if cls.obstacle(architecture) else packed.IMPLEMENTATION

    def decode(self, embeddings: Tensor, packing: Packing) -> Tensor:
        """[tokens, width] -> [tokens, width], each example as if it were alone."""
        output = self.model.base_model(
            inputs_embeds=embeddings[None],
            position_ids=to_device(packing.position, self.device)[None],
            use_cache=False,
            **packed.packed_arguments(packing),
        )
        return output.last_hidden_state.squeeze(0)

    def features(self, hidden: Tensor) -> Tensor:
        # These heads have no bias, so to scale their input is to scale their logits.
        config = self.architecture.config
        if config.model_type == "cohere":
            return hidden * config.logit_scale
        if config.model_type == "granite":
            return hidden / config.logits_scaling
        return hidden

    def packed_states(self, batch: Predictions, perturb: Perturbation | None) -> Tensor:
        packing = Packing([len(ids) for ids in batch.inputs], self.device)
        embeddings = self.embed(batch.inputs)
        return self.decode(perturb(embeddings, packing, 0) if perturb else embeddings, packing)

    def padded_logits(self, batch: Predictions, perturb: Perturbation | None) -> Tensor:
        rows = Padded(batch.inputs, self.device)
        with perturbing([self.model.get_input_embeddings()], [(0, rows)], perturb):
            return self.model(input_ids=rows.ids, attention_mask=rows.mask, use_cache=False).logits
