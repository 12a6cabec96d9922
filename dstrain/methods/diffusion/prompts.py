"""Prompts for `diffusion`, which encodes a prompt again at every pass, together with its response."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from dstrain.data.tokens import Role, Tokens
from dstrain.distributed.devices import to_device
from dstrain.methods.diffusion.layout import DiffusionLayout
from dstrain.methods.masked.decoding import Canvas
from dstrain.methods.masked.method import Beam
from dstrain.models.attention.packing import Packing
from dstrain.models.masked import EncoderPass, MaskedNetwork, pack


def length_head_view(max_length: int) -> int:
    """Return how many tokens from the end of a prompt the length head reads.

    The length of a prompt that was cut to make room would give the response's length away. A fixed limit
    hides that.
    """
    return max_length // 2


@dataclass(frozen=True)
class JointPrompts:
    """The `Prompts` of `diffusion`. A prompt attends to its response, so nothing of it can be cached."""

    network: MaskedNetwork
    layout: DiffusionLayout
    examples: Sequence[Tokens]
    max_length: int

    def length_logits(self) -> Tensor:
        alone = self.alone()
        return self.network.heads["length"](*self.network.encode_together(alone), packing=alone.packing)

    def alone(self) -> EncoderPass:
        """Return the pass over the prompts alone, without gradients, that feeds the length head."""
        view = length_head_view(self.max_length)
        prompts = [self.layout.prompt_alone(example, view) for example in self.examples]
        return EncoderPass(*pack(prompts, self.network.device), requires_grad=False)

    def canvas(self, beams: Sequence[Beam]) -> Canvas:
        device = self.network.device
        examples = [
            self.layout.canvas(self.examples[index], length, self.max_length) for index, length in beams
        ]
        ids, packing = pack([example.ids for example in examples], device)
        roles = np.concatenate([example.roles for example in examples])
        places = to_device(np.flatnonzero(roles == Role.RESPONSE), device)

        def states(response_ids: Tensor) -> Tensor:
            return self.network.encode(ids.index_copy(0, places, response_ids), packing)[places]

        return Canvas(Packing([beam.length for beam in beams], device), states, self.layout.markers.mask)
