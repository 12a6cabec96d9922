"""Draw the masks of `cmlm`: an exact number of each example's prompt tokens, and of its response tokens.

There are two draws, both on the host. Both are keyed on the seed, the step and the example's index in its
step (its slot), so neither depends on the ranks or the micro-batches.

- How many response tokens to mask: one Philox word for each example, on `Stream.MASK_COUNT`.
- Which tokens: one word for each token, also keyed on its position in the example, on `Stream.MASKS`.
"""

from collections.abc import Sequence

import numpy as np
import torch

from dstrain.data.batches import MicroBatch
from dstrain.data.tokens import Role, Tokens
from dstrain.kernels.philox import RANGE, random_words
from dstrain.methods.masked.streams import Stream
from dstrain.models.attention.packing import Packing


def target_counts(examples: Sequence[Tokens], slots: Sequence[int], seed: int, step: int) -> np.ndarray:
    """Draw how many of each response's n tokens to mask, uniformly from 1 to n.

    `slots` is each example's index in its step.
    """
    lengths = np.array([example.count(Role.RESPONSE) for example in examples])
    words = random_words(seed, step, torch.tensor(slots), 0, Stream.MASK_COUNT).numpy()
    return words * lengths // RANGE + 1


def draw_masks(batch: MicroBatch, source_rate: float) -> np.ndarray:
    """Draw the masks of the batch's examples, laid end to end: bool [tokens], true where masked.

    An example has floor(m * `source_rate`) of its m prompt tokens masked, and `target_counts` of its response
    tokens. The markers are never masked.
    """
    packing = Packing([len(example) for example in batch.examples], torch.device("cpu"))
    prompt_lengths = np.array([example.count(Role.PROMPT) for example in batch.examples])
    counts = np.zeros((len(batch.examples), len(Role)), dtype=np.int64)
    counts[:, Role.PROMPT] = prompt_lengths * source_rate + 1e-9  # an exact product must not round down
    counts[:, Role.RESPONSE] = target_counts(batch.examples, batch.slots, batch.seed, batch.step)

    # Among an example's tokens of one role, those with the lowest random words are masked.
    group = packing.span * len(Role) + np.concatenate([example.roles for example in batch.examples])
    slots, positions = torch.tensor(batch.slots)[packing.span], torch.from_numpy(packing.position)
    order = np.lexsort((random_words(batch.seed, batch.step, slots, positions, Stream.MASKS).numpy(), group))
    place_in_group = order.argsort() - group[order].searchsorted(group)
    return place_in_group < counts.flat[group]
