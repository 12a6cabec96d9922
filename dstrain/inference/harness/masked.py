"""Answer the harness's requests with an encoder that decodes at a given length: a length head's, or cmlm."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dstrain.data.bin_packing import runs_within
from dstrain.data.tokens import Tokens
from dstrain.distributed.devices import to_device
from dstrain.errors import UserError
from dstrain.inference.harness.backend import Backend, HarnessInference, Score, Stops
from dstrain.inference.harness.encoding import MarkedEncoding
from dstrain.inference.harness.queries import ROLLING, Query, TaskDecoding
from dstrain.methods.diffusion.elbo import draw_weights
from dstrain.methods.masked.method import Beam, MaskedMethod
from dstrain.models.choosing import log_probabilities
from dstrain.models.masked import MaskedNetwork


class MaskedBackend(Backend):
    """Scores a continuation by its ELBO given its length. The model decides how long a generated text is."""

    method: MaskedMethod

    def __init__(self, method: MaskedMethod, inference: HarnessInference) -> None:
        if inference.max_length:
            raise UserError(
                f"{method.architecture.name} reads the {method.max_length} tokens that it was trained on. "
                "Leave --max-length out."
            )
        super().__init__(method, inference)
        self._greedy = method.decoding(
            inference.decoding | {"temperature": 0, "length": None, "gold_length": True}
        )
        self.encoding = MarkedEncoding(method.layout, method.max_length, shares_room=method.shares_room)
        self.window = method.room

    def check(self, task: str, kind: str, asked: TaskDecoding) -> None:
        super().check(task, kind, asked)
        if kind == ROLLING and not getattr(self.method.layout, "takes_text", False):
            raise UserError(
                f"The task {task} scores whole texts, and {self.method.architecture.name} "
                "only models a response to a prompt. Leave the task out."
            )

    def decoding(self, asked: TaskDecoding) -> Any:
        decoding = self.method.decoding({"temperature": asked.temperature} | self.inference.decoding)
        if decoding.gold_length:
            raise UserError("The harness does not tell the gold length. Give --length N.")
        if not (decoding.length or self.method.settings.length_weight):
            raise UserError(
                f"{self.method.architecture.name} has no length head. To generate, give --length N."
            )
        return decoding

    def score(self, network: MaskedNetwork, pairs: Sequence[Tokens], queries: Sequence[Query]) -> list[Score]:
        bounds = self._bounds(network, pairs, [(query.key, 0) for query in queries])
        is_greedy = self.method.writes_responses(network, pairs, self.request(queries, self._greedy))
        return list(zip(bounds, is_greedy, strict=True))

    def score_texts(
        self, network: MaskedNetwork, texts: Sequence[list[Tokens]], queries: Sequence[Query]
    ) -> list[float]:
        chunks = [(row, number) for row, windows in enumerate(texts) for number in range(len(windows))]
        keys = [(queries[row].key, number) for row, number in chunks]
        bounds = self._bounds(network, [texts[row][number] for row, number in chunks], keys)
        return np.bincount([row for row, _ in chunks], bounds).tolist()

    def write(
        self, network: MaskedNetwork, queries: Sequence[Query], decoding: Any, stops: Stops
    ) -> list[str]:
        rows = [replace(query, prompt=query.prompt.rstrip()) for query in queries]
        return [stops.cut(own.text) for own in self.method.generate(network, self.request(rows, decoding))]

    def _bounds(
        self, network: MaskedNetwork, pairs: Sequence[Tokens], keys: Sequence[tuple[int, int]]
    ) -> list[float]:
        """Return each response's ELBO, by the draws of `ElboEstimator` for its key and chunk."""
        runs = runs_within(list(map(len, pairs)), self.inference.batch_tokens)
        return [bound for run in runs for bound in self._batch_bounds(network, pairs[run], keys[run])]

    def _batch_bounds(
        self, network: MaskedNetwork, pairs: Sequence[Tokens], keys: Sequence[tuple[int, int]]
    ) -> list[float]:
        prompts, totals = self.method.read(network, pairs), np.zeros(len(pairs))
        responses = [tokens.ids[tokens.answer].astype(np.int64) for tokens in pairs]
        copies = [
            (row, own) for row, ids in enumerate(responses) for own in self._weights(len(ids), *keys[row])
        ]
        for run in runs_within([len(pairs[row]) for row, _ in copies], self.inference.batch_tokens):
            rows, each = zip(*copies[run], strict=True)
            canvas = prompts.canvas([Beam(row, len(responses[row])) for row in rows])
            ids, weights = np.concatenate([responses[row] for row in rows]), np.concatenate(each)
            scored, device = np.flatnonzero(weights), network.device
            states = canvas.states(to_device(np.where(weights, canvas.mask_id, ids), device))
            log_p = log_probabilities(
                network, states[to_device(scored, device)], to_device(ids[scored], device)
            )
            np.add.at(
                totals, np.array(rows)[canvas.responses.span[scored]], weights[scored] * log_p.cpu().numpy()
            )
        return totals.tolist()

    def _weights(self, length: int, key: int, chunk: int) -> Iterator[np.ndarray]:
        """Yield the tokens' weights in each distinct draw, times its share of the draws."""
        draws, one_block = self.inference.draws, np.zeros(length, dtype=np.int64)
        drawn = draw_weights(one_block, draws, self._greedy.seed, key, chunk)
        distinct, counts = np.unique(drawn, axis=0, return_counts=True)
        yield from distinct * (counts / draws)[:, None]
