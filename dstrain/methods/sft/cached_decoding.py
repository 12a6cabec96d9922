"""Greedy and sampled generation on a packed causal model, with less work than transformers' loop does.

What all prompts begin with is read once, no prompt is padded, and finished rows leave the batch.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dstrain.distributed.devices import to_device
from dstrain.kernels.philox import random_uniform
from dstrain.methods.sft.settings import Decoding
from dstrain.models.attention.kv_cache import KvCache
from dstrain.models.attention.packing import Packing
from dstrain.models.attention.prefixes import shared_lengths
from dstrain.models.causal import CausalNetwork
from dstrain.models.choosing import TokenChooser, draw_columns, sampling_probabilities

_FINISHED_SHARE = 0.25
"""Finished rows leave once they are this share of the batch, since that copies the cache."""


def complete_from_cache(
    network: CausalNetwork,
    prompts: Sequence[np.ndarray],
    keys: Sequence[int],
    decoding: Decoding,
    stop_ids: Sequence[int],
    has_ended: Callable[[list[int]], bool],
    batch_tokens: int,
) -> list[list[int]]:
    """Return what `complete` does without beams, for a network that `shares_prefixes`.

    A pass reads the next tokens of every row, at most `batch_tokens` in all. A row writes a token whenever it
    has read all that it has.
    """
    cache = KvCache(max(map(len, prompts)) + decoding.max_new_tokens)
    chooser, device = TokenChooser(network, prompts, banned=()), network.device
    common = int(min([len(prompts[0]) - 1, *shared_lengths(prompts)[1:]]))
    for start in range(0, common, batch_tokens):
        _read(network, cache, [prompts[0][start:common][:batch_tokens]], np.array([start]))
    cache.keep(to_device(np.zeros(len(prompts), dtype=np.int64), device))
    written: list[list[int]] = [[] for _ in prompts]
    rows, is_open = np.arange(len(prompts)), np.ones(len(prompts), dtype=bool)
    unread, read = [prompt[common:] for prompt in prompts], np.full(len(prompts), common)
    while is_open.any():
        if (~is_open[rows]).mean() >= _FINISHED_SHARE:
            cache.keep(to_device(np.flatnonzero(is_open[rows]), device))
            rows = rows[is_open[rows]]
        spans = [unread[row][: max(1, batch_tokens // len(rows))] for row in rows]
        states = _read(network, cache, spans, read[rows])
        for row, span in zip(rows, spans, strict=True):
            if is_open[row]:  # a finished row reads its last token again, until it leaves
                unread[row], read[row] = unread[row][len(span) :], read[row] + len(span)
        places = np.flatnonzero([not len(unread[row]) for row in rows])
        due = rows[places]
        draws = [(keys[row], len(written[row])) for row in due]
        tokens = _choose(chooser, states[to_device(places, device)], due, draws, decoding) if draws else []
        for row, token in zip(due, tokens, strict=True):
            unread[row] = np.array([token])
            written[row] += [token] * (token not in stop_ids)
            is_full = len(written[row]) == decoding.max_new_tokens
            is_open[row] = not (token in stop_ids or is_full or has_ended(written[row]))
    return written


def _read(network: CausalNetwork, cache: KvCache, spans: list[np.ndarray], starts: np.ndarray) -> Tensor:
    """Add a span of each row to the cache, and return the state of each span's last token."""
    packing = Packing(list(map(len, spans)), network.device)
    positions = packing.position + starts[packing.span]
    attention = cache.attention(packing, positions, ends=positions + 1)
    states = network.decode(network.embed(spans), packing, positions, attention)
    return states.index_select(0, to_device(packing.bounds[1:] - 1, network.device))


def _choose(
    chooser: TokenChooser, states: Tensor, rows: np.ndarray, draws: list[tuple[int, int]], decoding: Decoding
) -> list[int]:
    """Return each row's next token. `draws` has the key and the position by which `KeyedDraw` samples it."""

    def choose(chunk: slice, logits: Tensor) -> tuple[Tensor]:
        if not decoding.temperature:
            return (logits.argmax(1),)
        keys, positions = torch.tensor(draws[chunk]).unbind(1)
        uniform = to_device(random_uniform(decoding.seed, 0, keys, positions, 0), logits.device)
        tempered = sampling_probabilities(logits, decoding.temperature, decoding.top_k, decoding.top_p)
        return (draw_columns(tempered, uniform).squeeze(1),)

    [columns] = chooser.map_logits(choose, states, to_device(rows, states.device))
    return chooser.ids_of(columns).tolist()
