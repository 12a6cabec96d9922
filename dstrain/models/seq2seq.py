"""The `Network` for encoder-decoder (seq2seq) models."""

from itertools import compress, pairwise
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from dstrain.distributed.devices import to_device
from dstrain.models.attention import t5
from dstrain.models.attention.packing import Packing
from dstrain.models.attention.t5 import BiasedAttention
from dstrain.models.autoregressive import AutoregressiveNetwork, Padded, Perturbation, Predictions, perturbing
from dstrain.models.hf.architecture import Architecture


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

    def shared_states(self, batch: Predictions) -> Tensor:
        is_new = np.array([True, *(not np.array_equal(*pair) for pair in pairwise(batch.sources))])
        distinct = list(compress(batch.sources, is_new))
        once, sources, inputs = (
            Packing(list(map(len, part)), self.device) for part in (distinct, batch.sources, batch.inputs)
        )
        copies = once.bounds[is_new.cumsum() - 1][sources.span] + sources.position
        encoded = self.encode(self.embed(distinct), once).index_select(0, to_device(copies, self.device))
        states = self.decode(self.embed(batch.inputs), inputs, encoded, sources)
        return states.index_select(0, to_device(batch.places, self.device))

    def padded_logits(self, batch: Predictions, perturb: Perturbation | None) -> Tensor:
        sources, inputs = Padded(batch.sources, self.device), Padded(batch.inputs, self.device)
        stacks = (self.model.get_encoder(), self.model.get_decoder()) if perturb else ()
        tables = [getattr(stack, "embed_tokens", None) or stack.get_input_embeddings() for stack in stacks]
        with perturbing(tables, [(1, sources), (0, inputs)], perturb):
            output = self.model(
                input_ids=sources.ids,
                attention_mask=sources.mask,
                decoder_input_ids=inputs.ids,
                use_cache=False,
                **self.routing.options,
            )
        self.routing.record(output.get("encoder_router_logits"), sources.packing, sources.slots)
        self.routing.record(output.get("decoder_router_logits"), inputs.packing, inputs.slots)
        return output.logits


def first_decoder_input(architecture: Architecture) -> int:
    """Return `decoder_start`, but for mBART the language tag, which follows EOS at the end of a target."""
    closing = architecture.tokenizer.target_frame[1]
    return closing[-1] if len(closing) > 1 else decoder_start(architecture.config)


def decoder_start(config: Any) -> int:
    """Return the decoder's first input: the token with which transformers would begin to generate."""
    decoder = getattr(config, "decoder", config)
    keys = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
    ids = (getattr(owner, key, None) for key in keys for owner in (config, decoder))
    return next((token for token in ids if token is not None), 0)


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
