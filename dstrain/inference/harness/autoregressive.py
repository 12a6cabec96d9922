"""Answer the harness's requests with a causal or seq2seq model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS

from dstrain.data.bin_packing import runs_within
from dstrain.data.tokens import Tokens
from dstrain.errors import UserError
from dstrain.inference.harness.backend import Backend, HarnessInference, Score, Stops
from dstrain.inference.harness.encoding import PlainEncoding
from dstrain.inference.harness.queries import Query, TaskDecoding
from dstrain.methods.base import Method, with_options
from dstrain.methods.sft.cached_decoding import complete_from_cache
from dstrain.methods.sft.decoding import complete
from dstrain.methods.sft.settings import Decoding
from dstrain.models.attention.patterns import CAUSAL
from dstrain.models.attention.prefixes import shared_lengths
from dstrain.models.autoregressive import AutoregressiveNetwork, Predictions
from dstrain.models.causal import CausalNetwork
from dstrain.models.hf.generation import listed_ids
from dstrain.models.seq2seq import first_decoder_input

_ATTENDED = 4
"""Attention may hold so many times `batch_tokens`, as a cache or as copies of shared contexts."""

Inputs = tuple[tuple[int, ...], tuple[int, ...]]
"""What the encoder reads, if there is one, and what the decoder reads."""


class AutoregressiveBackend(Backend):
    """Gives the results of the harness's own `hf` model, and reads a context once for all its choices."""

    gives_bounds = False

    def __init__(self, method: Method, inference: HarnessInference) -> None:
        super().__init__(method, inference)
        with_options(Decoding(), inference.decoding)
        architecture = method.architecture
        self._start = first_decoder_input(architecture) if architecture.family == "seq2seq" else None
        self.encoding = PlainEncoding(architecture.tokenizer, self.max_length, self._start is not None)
        self.window = self.max_length

    def decoding(self, asked: TaskDecoding) -> Decoding:
        values = {key: getattr(asked, key) for key in ("temperature", "top_p", "top_k", "beams")}
        values["max_new_tokens"] = asked.max_new_tokens or DEFAULT_MAX_GEN_TOKS
        return with_options(Decoding(), values | self.inference.decoding)

    def score(
        self, network: AutoregressiveNetwork, pairs: Sequence[Tokens], queries: Sequence[Query] = ()
    ) -> list[Score]:
        if network.pattern != CAUSAL:
            raise UserError(f"lm-eval scores a causal model token by token, which {network.pattern} is not.")
        targets = [tokens.ids[tokens.answer] for tokens in pairs]
        owners: dict[Inputs, list[int]] = defaultdict(list)  # choices of one token have the same inputs
        for row, tokens in enumerate(pairs):
            owners[self._inputs(tokens)].append(row)
        scores = {}
        for batch in self._scoring_batches(network, list(owners)):
            sources, inputs = ([np.array(ids) for ids in side] for side in zip(*batch, strict=True))
            ends = np.cumsum(list(map(len, inputs)))
            end_of = {row: end for one, end in zip(batch, ends, strict=True) for row in owners[one]}
            places = np.concatenate([np.arange(end - len(targets[row]), end) for row, end in end_of.items()])
            wanted = [targets[row] for row in end_of]
            predictions = Predictions(
                sources * (self._start is not None), inputs, places, np.concatenate(wanted)
            )
            log_p, is_greedy = (
                part.cpu().split(list(map(len, wanted))) for part in network.score_targets(predictions)
            )
            for row, own, greedy in zip(end_of, log_p, is_greedy, strict=True):
                scores[row] = float(own.double().sum()), bool(greedy.all())
        return [scores[row] for row in range(len(pairs))]

    def score_texts(
        self, network: AutoregressiveNetwork, texts: Sequence[list[Tokens]], queries: Sequence[Query]
    ) -> list[float]:
        scores = iter(self.score(network, list(chain(*texts))))
        return [sum(log_p for log_p, _ in islice(scores, len(windows))) for windows in texts]

    def write(self, network: Any, queries: Sequence[Query], decoding: Decoding, stops: Stops) -> list[str]:
        if self._start is not None and (positions := self.method.architecture.max_length):
            decoding = decoding.model_copy(
                update={"max_new_tokens": min(decoding.max_new_tokens, positions - 1)}
            )
        prompts = [self.encoding.prompt(query, decoding.max_new_tokens) for query in queries]
        budget, ends = self.inference.batch_tokens, self._end_ids()
        texts: dict[int, str] = {}
        is_cached = _shares_prefixes(network) and network.model_type.caches and decoding.beams == 1

        def rows_that_fit(longest: int) -> int:
            if is_cached:
                return _ATTENDED * budget // (longest + decoding.max_new_tokens)
            return budget // (longest * decoding.beams) if network.batches else 1

        for rows in _longest_first(list(map(len, prompts)), rows_that_fit):
            batch = (
                network,
                [prompts[row] for row in rows],
                [queries[row].key for row in rows],
                decoding,
                ends,
            )
            if is_cached:
                written = complete_from_cache(*batch, stops.found_at_end, budget)
            else:
                written = complete(*batch, self._start, stops.found_at_end)
            texts.update(zip(rows, map(stops.text_of, written), strict=True))
        return [texts[row] for row in range(len(queries))]

    def _inputs(self, tokens: Tokens) -> Inputs:
        if self._start is None:
            return (), tuple(tokens.ids[:-1].tolist())
        source, target = (tokens.ids[side].tolist() for side in (~tokens.answer, tokens.answer))
        return tuple(source), (self._start, *target[:-1])

    def _scoring_batches(self, network: AutoregressiveNetwork, inputs: list[Inputs]) -> list[list[Inputs]]:
        budget, inputs = self.inference.batch_tokens, sorted(inputs)
        lengths = np.array([len(source) + len(ids) for source, ids in inputs])
        if not network.packs:
            batches = _longest_first(lengths.tolist(), lambda longest: budget // longest)
            return [[inputs[row] for row in rows] for rows in batches]
        if _shares_prefixes(network):
            own = lengths - shared_lengths([np.array(ids) for _, ids in inputs])
            lengths = np.maximum(own, -(-lengths // _ATTENDED))
        return [inputs[run] for run in runs_within(lengths.tolist(), budget)]

    def _end_ids(self) -> list[int]:
        architecture = self.method.architecture
        listed = (
            architecture.generation.get("eos_token_id"),
            getattr(architecture.config, "eos_token_id", None),
        )
        ids = chain(self.method.stop_ids, *map(listed_ids, (self.stock.eos_token_id, *listed)))
        return list(dict.fromkeys(ids))


def _shares_prefixes(network: AutoregressiveNetwork) -> bool:
    return isinstance(network, CausalNetwork) and network.shares_prefixes


def _longest_first(lengths: Sequence[int], rows_that_fit: Callable[[int], int]) -> Iterator[list[int]]:
    """Yield batches of rows of similar length, each as large as its longest row allows."""
    waiting = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    while waiting:
        size = max(1, rows_that_fit(lengths[waiting[0]]))
        yield waiting[:size]
        waiting = waiting[size:]
