"""The `Network` for encoder-decoder (seq2seq) models."""

from typing import Any

import transformers
from torch import Tensor

from dstrain.models.attention import t5
from dstrain.models.attention.packing import Packing
from dstrain.models.attention.t5 import BiasedAttention
from dstrain.models.autoregressive import AutoregressiveNetwork, Padded, Perturbation, Predictions, perturbing


class Seq2SeqNetwork(AutoregressiveNetwork):
    """An encoder-decoder model. T5 and mT5 run packed, and other types take the plain path."""

    auto_class = transformers.AutoModelForSeq2SeqLM
    packed_attention = t5.IMPLEMENTATION

    def encode(self, embeddings: Tensor, packing: Packing) -> Tensor:
        """Map packed source embeddings to the encoder's output, both [tokens, width], each as if alone."""
        return _run_stack(self.model.encoder, embeddings, packing)

    def decode(self, embeddings: Tensor, packing: Packing, encoded: Tensor, sources: Packing) -> Tensor:
        """Map packed target embeddings to the decoder's last hidden states, both [tokens, width].

        Each target attends causally to itself, and to its own source in `encoded`, which is the output of
        `encode` for the packing `sources`.
        """
        attention = t5.cross_attention(packing, sources)
        return _run_stack(self.model.decoder, embeddings, packing, encoded[None], attention)

    def packed_states(self, batch: Predictions, perturb: Perturbation | None) -> Tensor:
        sources = Packing([len(ids) for ids in batch.sources], self.device)
        inputs = Packing([len(ids) for ids in batch.inputs], self.device)
        # One lookup, so that the table is gathered and its gradient is built once.
        embeddings = self.embed([*batch.sources, *batch.inputs])
        source, target = embeddings.split([len(sources.span), len(inputs.span)])
        if perturb:
            source, target = perturb(source, sources, 1), perturb(target, inputs, 0)
        return self.decode(target, inputs, self.encode(source, sources), sources)

    def padded_logits(self, batch: Predictions, perturb: Perturbation | None) -> Tensor:
        sources, inputs = Padded(batch.sources, self.device), Padded(batch.inputs, self.device)
        tables = [
            stack.get_input_embeddings() for stack in (self.model.get_encoder(), self.model.get_decoder())
        ]
        with perturbing(tables, [(1, sources), (0, inputs)], perturb):
            return self.model(
                input_ids=sources.ids,
                attention_mask=sources.mask,
                decoder_input_ids=inputs.ids,
                use_cache=False,
            ).logits


def _run_stack(
    stack: Any,
    embeddings: Tensor,
    packing: Packing,
    encoded: Tensor | None = None,
    cross: BiasedAttention | None = None,
) -> Tensor:
    """Run T5's encoder or decoder as transformers does, but without building a [tokens, tokens] bias."""
    compute_bias = stack.block[0].layer[0].SelfAttention.compute_bias
    attention = t5.self_attention(packing, compute_bias, causal=stack.is_decoder)
    hidden = stack.dropout(embeddings[None])
    for block in stack.block:
        hidden, *_ = block(hidden, None, attention, encoded, None, cross)
    return stack.dropout(stack.final_layer_norm(hidden)).squeeze(0)
