"""The `Network` for decoder-only (causal) language models."""

import transformers
from torch import Tensor

from dstrain.distributed.devices import to_device
from dstrain.models.attention import packed
from dstrain.models.attention.packing import Packing
from dstrain.models.autoregressive import AutoregressiveNetwork, Padded, Perturbation, Predictions, perturbing


class CausalNetwork(AutoregressiveNetwork):
    """A decoder-only model, such as Llama or GPT-2."""

    auto_class = transformers.AutoModelForCausalLM

    def decode(self, embeddings: Tensor, packing: Packing) -> Tensor:
        """Map packed embeddings to last hidden states, both [tokens, width], each example as if alone."""
        output = self.model.base_model(
            inputs_embeds=embeddings[None],
            position_ids=to_device(packing.position, self.device)[None],
            use_cache=False,
            **packed.packed_arguments(packing, self.pattern),
        )
        return output.last_hidden_state.squeeze(0)

    def packed_states(self, batch: Predictions, perturb: Perturbation | None) -> Tensor:
        packing = Packing([len(ids) for ids in batch.inputs], self.device)
        embeddings = self.embed(batch.inputs)
        return self.decode(perturb(embeddings, packing, 0) if perturb else embeddings, packing)

    def padded_logits(self, batch: Predictions, perturb: Perturbation | None) -> Tensor:
        rows = Padded(batch.inputs, self.device)
        with perturbing([self.model.get_input_embeddings()], [(0, rows)], perturb):
            return self.model(input_ids=rows.ids, attention_mask=rows.mask, use_cache=False).logits
