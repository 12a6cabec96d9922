"""How each kind of masked LM runs its embedding block and its layers on a packed sequence.

A row of `MODEL_TYPES` names one of these classes. `MaskedNetwork` makes an instance for each forward pass.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.distributed.devices import to_device
from dstrain.models.attention.packing import Packing
from dstrain.models.attention.patterns import FULL

_ESM_UNMASKED_SHARE = 1 - 0.15 * 0.8
"""The share of tokens that were not the mask token in ESM's pretraining."""


class EncoderSteps:
    """The steps of BERT and most of its relatives. Hidden states are [1, tokens, width].

    Args:
        backbone: The transformers model without its head.
        ids: [tokens], the tokenizer's ids.
        packing: The examples' boundaries.
        positions: [1, tokens], the position ids.
    """

    def __init__(self, backbone: Any, ids: Tensor, packing: Packing, positions: Tensor) -> None:
        self.backbone, self.ids, self.packing, self.positions = backbone, ids, packing, positions

    def embed(self, tokens: Tensor) -> Tensor:
        """Turn the tokens' rows of the embedding table into the first layer's input."""
        return self.backbone.embeddings(input_ids=None, inputs_embeds=tokens, position_ids=self.positions)

    def run_layer(self, layer: nn.Module, hidden: Tensor, **options: Any) -> Tensor:
        """Run one layer. It hands `options` on to the packed attention."""
        return layer(hidden, **options)


class ElectraSteps(EncoderSteps):
    """ELECTRA's embeddings may have another width than its layers."""

    def embed(self, tokens: Tensor) -> Tensor:
        hidden, project = super().embed(tokens), getattr(self.backbone, "embeddings_project", None)
        return project(hidden) if project else hidden


class RotarySteps(EncoderSteps):
    """An encoder with rotary positions. EuroBERT has no embedding block, only the table."""

    def embed(self, tokens: Tensor) -> Tensor:
        hidden = super().embed(tokens) if hasattr(self.backbone, "embeddings") else tokens
        self._rotation = self.backbone.rotary_emb(hidden, self.positions)
        return hidden

    def run_layer(self, layer: nn.Module, hidden: Tensor, **options: Any) -> Tensor:
        return layer(hidden, position_embeddings=self._rotation, **options)


class ModernBertSteps(EncoderSteps):
    """ModernBERT has rotary positions, with other frequencies in its local layers than in its global ones."""

    def embed(self, tokens: Tensor) -> Tensor:
        hidden, kinds = self.backbone.embeddings(inputs_embeds=tokens), set(self.backbone.config.layer_types)
        self._rotations = {kind: self.backbone.rotary_emb(hidden, self.positions, kind) for kind in kinds}
        return hidden

    def run_layer(self, layer: Any, hidden: Tensor, **options: Any) -> Tensor:
        return layer(hidden, position_embeddings=self._rotations[layer.attention_type], **options)


class EsmSteps(EncoderSteps):
    """ESM-2 has rotary positions, and ESM-1b and ESM-1v have learned ones. All use token dropout."""

    def embed(self, tokens: Tensor) -> Tensor:
        hidden = super().embed(self._drop_masks(tokens) if self.backbone.config.token_dropout else tokens)
        rotary = self.backbone.rotary_emb
        self._rotation = rotary(hidden, self.positions) if rotary else None
        return hidden

    def run_layer(self, layer: nn.Module, hidden: Tensor, **options: Any) -> Tensor:
        return layer(hidden, position_embeddings=self._rotation, **options)

    def _drop_masks(self, tokens: Tensor) -> Tensor:
        """Zero the masks' embeddings, and scale the others up by their own example's masked share."""
        unmasked, bounds = self.ids != self.backbone.config.mask_token_id, self.packing.device_bounds
        counts = F.pad(unmasked.cumsum(0), (1, 0))[bounds].diff()
        scales = _ESM_UNMASKED_SHARE * bounds.diff() / counts.clamp(min=1)
        factors = unmasked * scales[to_device(self.packing.span, self.packing.device)]
        return (tokens * factors[:, None]).to(tokens.dtype)


class DebertaSteps(EncoderSteps):
    """DeBERTa has an attention of its own, so its layers run on padded rows, under a block-diagonal mask.

    That attention depends only on the distance between two tokens, so an example may start anywhere in a row.
    """

    def run_layer(self, layer: nn.Module, hidden: Tensor, **options: Any) -> Tensor:
        encoder, rows = self.backbone.encoder, self.packing.rows
        padded, _ = layer(rows.scatter(hidden[0]), rows.allowed(FULL), **self._relative_positions)
        output = rows.gather(padded)
        if encoder.conv and layer is encoder.layer[0]:
            output = self._convolve(hidden[0], output)
        return output[None]

    @cached_property
    def _relative_positions(self) -> dict[str, Tensor]:
        """The bucket of each pair of columns, and the buckets' embeddings, which all layers share."""
        encoder = self.backbone.encoder
        if not encoder.relative_attention:
            return {}
        # On the host, since transformers' code would wait for a GPU.
        buckets = encoder.get_rel_pos(torch.empty(self.packing.row_width, 0, device="cpu"))
        # A copy, since ZeRO-3 has released the weight by the time that a checkpointed layer runs again.
        embeddings = encoder.get_rel_embedding().clone()
        return {"relative_pos": to_device(buckets, self.packing.device), "rel_embeddings": embeddings}

    def _convolve(self, layer_input: Tensor, layer_output: Tensor) -> Tensor:
        """Run the first layer's convolution on one row, with enough zeros between examples to part them."""
        convolution, bounds = self.backbone.encoder.conv, self.packing.bounds
        spaced = bounds + convolution.conv.padding[0] * np.arange(len(bounds))
        row = self.packing.in_rows(spaced[:-1], int(spaced[-1]))
        is_token = (row.spans >= 0).int()
        return row.gather(convolution(row.scatter(layer_input), row.scatter(layer_output), is_token))
