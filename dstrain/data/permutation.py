"""Random permutations that are computed at any position, and never held as an array."""

import numpy as np

_ROUNDS = 8
_FEWEST_BITS = 6  # with fewer, the rounds could reach only a few permutations
_GOLDEN = 0x9E3779B97F4A7C15


def scrambled(values: np.ndarray, seed: int = 0) -> np.ndarray:
    """Mix unsigned 64-bit numbers with a seed by SplitMix64's finaliser, which is one to one."""
    mixed = values + np.uint64(seed * _GOLDEN % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def key_of(*numbers: int | np.ndarray) -> np.ndarray:
    """Return the key of a permutation, or with an array among `numbers` one key for each of its items."""
    key = np.zeros(1, np.uint64)
    for number in numbers:
        key = scrambled(key + np.asarray(number, np.uint64), 1)
    return key


def permuted(positions: np.ndarray, size: int | np.ndarray, key: np.ndarray) -> np.ndarray:
    """Return the items at `positions` of the random permutation of `range(size)` that `key` chooses.

    `size` and `key` may differ from position to position. A Feistel network permutes the next power of two,
    and a result beyond `size` goes through it again until it is within.

    Example:
        >>> sorted(permuted(np.arange(5), 5, key_of(0)).tolist())
        [0, 1, 2, 3, 4]
    """
    items = positions.astype(np.uint64)
    sizes, keys = (np.broadcast_to(np.asarray(part, np.uint64), items.shape) for part in (size, key))
    bits = np.maximum(np.frexp(sizes - np.uint64(1))[1], _FEWEST_BITS).astype(np.uint64)
    waiting = np.arange(len(items))
    while len(waiting):
        items[waiting] = result = _feistel(items[waiting], bits[waiting], keys[waiting])
        waiting = waiting[result >= sizes[waiting]]
    return items.astype(np.int64)


def _feistel(items: np.ndarray, bits: np.ndarray, keys: np.ndarray) -> np.ndarray:
    one = np.uint64(1)
    low_bits = bits >> one
    masks = (one << low_bits) - one, (one << (bits - low_bits)) - one
    halves = items & masks[0], items >> low_bits
    for turn in range(_ROUNDS):
        changed = halves[turn % 2]
        changed ^= scrambled(halves[1 - turn % 2] ^ keys, turn + 1) & masks[turn % 2]
    return halves[0] | (halves[1] << low_bits)
