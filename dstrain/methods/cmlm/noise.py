"""Which tokens are masked: an exact number on each side of an example."""

from collections.abc import Sequence

import numpy as np
import torch

from dstrain.data.batches import MicroBatch
from dstrain.data.tokens import Role, Tokens
from dstrain.kernels.philox import RANGE, random_words
from dstrain.methods.masked.streams import Stream
from dstrain.models.attention.packing import Packing


def target_counts(examples: Sequence[Tokens], slots: Sequence[int], seed: int, step: int) -> np.ndarray:
    """How many of each response's n tokens are masked: uniform from 1 to n."""
    lengths = np.array([example.count(Role.RESPONSE) for example in examples])
    words = random_words(seed, step, torch.tensor(slots), 0, Stream.MASK_COUNT).numpy()
    return words * lengths // RANGE + 1


def draw_masks(batch: MicroBatch, source_rate: float) -> np.ndarray:
    """True for the masked tokens of the examples, end to end. All of it happens on the host."""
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
