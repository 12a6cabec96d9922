"""Answer queries on all ranks. Rank 0 has them from the harness, and the others wait for its orders."""

import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dstrain.distributed.memory import keeping_freed_memory
from dstrain.errors import UserError
from dstrain.evaluation.answers import Answer
from dstrain.evaluation.asking import naming_the_row
from dstrain.evaluation.truncation import warn_of_truncation
from dstrain.inference.experts import Experts
from dstrain.inference.harness.autoregressive import AutoregressiveBackend
from dstrain.inference.harness.backend import Backend, HarnessInference
from dstrain.inference.harness.diffusion import DiffusionBackend
from dstrain.inference.harness.masked import MaskedBackend
from dstrain.inference.harness.queries import Query
from dstrain.inference.replicas import Replicas
from dstrain.methods.base import Method
from dstrain.methods.diffusion.method import Diffusion
from dstrain.methods.masked.method import MaskedMethod
from dstrain.models.finite import NotFinite, checking_logits


def backend_for(method: Method, inference: HarnessInference) -> Backend:
    """Return the backend for a method's models, or raise `UserError` if there is none."""
    if isinstance(method, Diffusion) and method.settings.writes_end_tokens:
        return DiffusionBackend(method, inference)
    if isinstance(method, MaskedMethod):
        return MaskedBackend(method, inference)
    if method.architecture.family == "masked":
        raise UserError(
            f"lm-eval cannot score an encoder of the method {type(method).__name__}, which builds on neither "
            "diffusion nor cmlm. Use `dstrain evaluate`."
        )
    return AutoregressiveBackend(method, inference)


@dataclass(frozen=True)
class HarnessReplicas(Replicas):
    """`Replicas` whose rows are queries. An answer's `prediction` is what the harness gets, as JSON."""

    inference: HarnessInference

    def respond(self, kind: str, queries: Sequence[Query]) -> list[Any]:
        """On rank 0: have all ranks answer queries of one type of request."""
        self._order((kind, queries))
        answers = self.answer(queries, [kind])
        warn_of_truncation([answer.truncated for answer in answers], queries)
        return [json.loads(str(answer.prediction)) for answer in answers]

    def serve(self) -> None:
        """On any other rank: take part in each `respond`, until rank 0 calls `dismiss`."""
        while order := self._order(None):
            kind, queries = order
            self.answer(queries, [kind])

    def dismiss(self) -> None:
        self._order(None)

    def _order(self, order: tuple[str, Sequence[Query]] | None) -> tuple[str, Sequence[Query]] | None:
        if not self.ranks:
            return order
        self.ranks.connect()  # which waits for rank 0 without a timeout
        return self.ranks.from_main(lambda: order)

    @torch.no_grad()
    def _ask(
        self, expert: str | None, rows: list[Any], keys: list[int], fields: Collection[str]
    ) -> list[Answer]:
        model = self.loaded.model(str(expert)) if isinstance(self.loaded, Experts) else self.loaded
        [kind] = fields
        if self.check:
            self.check(model.method)
        respond = getattr(backend_for(model.method, self.inference), kind)
        lost: list[set[str]] = [set() for _ in rows]
        queries = [replace(row, on_cut=parts.add) for row, parts in zip(rows, lost, strict=True)]

        def finite(part: slice) -> list[Any]:
            responses = respond(model.network, queries[part])
            if not _is_finite(responses):
                raise NotFinite("likelihoods")
            return responses

        with keeping_freed_memory(model.network.device.type), checking_logits(model.network):
            responses = naming_the_row(finite, [row.origin for row in rows], model.method)
        return [
            Answer(prediction=json.dumps(response), expert=expert, truncated=tuple(sorted(parts)))
            for response, parts in zip(responses, lost, strict=True)
        ]


def _is_finite(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_finite, value))
    return not isinstance(value, float) or math.isfinite(value)
