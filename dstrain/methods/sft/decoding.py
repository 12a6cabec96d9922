"""Greedy, beam and sampled generation for a batch of prompts, on transformers' own search loop."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import transformers
from torch import Tensor

from dstrain.distributed.devices import to_device
from dstrain.errors import UserError
from dstrain.kernels.philox import random_uniform
from dstrain.kernels.sdpa import without_cudnn_attention
from dstrain.methods.sft.settings import Decoding
from dstrain.models.attention.patterns import CAUSAL
from dstrain.models.autoregressive import AutoregressiveNetwork


@without_cudnn_attention()
def complete(
    network: AutoregressiveNetwork,
    prompts: Sequence[np.ndarray],
    keys: Sequence[int],
    decoding: Decoding,
    stop_ids: Sequence[int],
    decoder_start: int | None,
    has_ended: Callable[[list[int]], bool] | None = None,
) -> list[list[int]]:
    """Generate a continuation of each prompt, and return its ids without the token that ends it.

    Args:
        network: A causal or seq2seq network.
        prompts: Each prompt's ids.
        keys: Each prompt's sampling key, from `Request.keys`.
        decoding: The search or sampling settings.
        stop_ids: The tokens that end a response. The first also serves as padding.
        decoder_start: The first input of a seq2seq model's decoder, or None for a causal model.
        has_ended: Tells from a response's ids so far that it needs no more. A beam search ignores it.
    """
    if network.pattern != CAUSAL:
        raise UserError(
            f"transformers cannot generate with {network.pattern}. Give the method its own `generate`."
        )
    vocabulary, device = network.vocabulary, network.device

    def rows(ids: Sequence[int]) -> list[int]:
        return vocabulary.rows(torch.tensor(ids, device=device)).tolist()

    stops = rows(stop_ids)
    ids, mask = _pad(prompts, stop_ids[0], on_left=decoder_start is None)
    start = ids.shape[1] if decoder_start is None else 1
    processors = transformers.LogitsProcessorList()
    if len(vocabulary.kept) and not vocabulary.trimmed:
        processors.append(TrainedOrCopied(vocabulary.kept, to_device(ids, device)))
    if decoding.temperature:
        processors += _sampling(decoding, keys, start)

    def ids_written(sequences: Tensor) -> list[list[int]]:
        return (
            vocabulary.kept[sequences[:, start:]] if vocabulary.trimmed else sequences[:, start:]
        ).tolist()

    criteria = transformers.StoppingCriteriaList()
    if has_ended and decoding.beams == 1:
        criteria.append(lambda own, _, **__: torch.tensor([*map(has_ended, ids_written(own))], device=device))
    network.model.generation_config = transformers.GenerationConfig(
        max_new_tokens=decoding.max_new_tokens,
        num_beams=decoding.beams,
        eos_token_id=stops,
        pad_token_id=stops[0],
        decoder_start_token_id=None if decoder_start is None else rows([decoder_start])[0],
        use_cache=network.model_type.caches,
    )
    written = network.model.generate(
        input_ids=vocabulary.rows(to_device(ids, device)),
        attention_mask=to_device(mask, device),
        generation_config=network.model.generation_config,
        logits_processor=processors,
        stopping_criteria=criteria,
        # Ranks hold the same prompts, but unlike devices may round differently and end at other steps.
        synced_gpus=network.is_sharded,
    )
    return [
        list(itertools.takewhile(lambda token: token not in stop_ids, row)) for row in ids_written(written)
    ]


def _pad(prompts: Sequence[np.ndarray], filler: int, on_left: bool) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(prompt) for prompt in prompts])
    real = np.arange(lengths.max()) < lengths[:, None]
    real = real[:, ::-1] if on_left else real
    ids = np.full(real.shape, filler, dtype=np.int64)
    ids[real] = np.concatenate(prompts)
    return ids, real.astype(np.int64)


def _sampling(decoding: Decoding, keys: Sequence[int], start: int) -> list[transformers.LogitsProcessor]:
    processors = [transformers.TemperatureLogitsWarper(decoding.temperature)]
    if decoding.top_k:
        processors.append(transformers.TopKLogitsWarper(decoding.top_k))
    if decoding.top_p < 1:
        processors.append(transformers.TopPLogitsWarper(decoding.top_p))
    return [*processors, KeyedDraw(decoding.seed, torch.tensor(keys), start)]


class KeyedDraw(transformers.LogitsProcessor):
    """Samples the next token and sets all other logits to -inf, so that greedy search takes it.

    The draw is keyed on `seed`, the prompt's key and the token's position in the response, so batching
    changes nothing. `start` is the length of `input_ids` before the first generated token.
    """

    def __init__(self, seed: int, keys: Tensor, start: int) -> None:
        self._seed, self._keys, self._start = seed, keys, start

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        draws = random_uniform(self._seed, 0, self._keys, input_ids.shape[1] - self._start, 0)
        cumulative = scores.softmax(1, dtype=torch.float64).cumsum(1)
        # A quantile in (0, 1] never lands on a token of probability zero.
        quantiles = (1 - to_device(draws, scores.device))[:, None] * cumulative[:, -1:]
        return torch.full_like(scores, -torch.inf).scatter_(1, torch.searchsorted(cumulative, quantiles), 0.0)


class TrainedOrCopied(transformers.LogitsProcessor):
    """Bans every token but the trained ones (`kept`) and the prompt's own, after trimmed training.

    A model that was trained on a trimmed vocabulary gets its other rows back, untrained, in its export.
    """

    def __init__(self, kept: Tensor, prompts: Tensor) -> None:
        self._allowed = torch.cat([kept.expand(len(prompts), -1), prompts], dim=1)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        allowed = self._allowed.repeat_interleave(len(scores) // len(self._allowed), dim=0)  # for each beam
        return torch.full_like(scores, -torch.inf).scatter_(1, allowed, scores.gather(1, allowed))
