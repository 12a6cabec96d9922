"""The harness's requests as rows, which ranks share out, experts are retrieved for, and a model answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from lm_eval.models.utils import normalize_gen_kwargs

from dstrain.data.example import Example

LIKELIHOOD, ROLLING, GENERATION = "loglikelihood", "loglikelihood_rolling", "generate_until"
"""The harness's types of request."""


@dataclass(frozen=True)
class TaskDecoding:
    """A task's `generation_kwargs`."""

    until: tuple[str, ...] = ()
    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    beams: int = 1
    unknown: tuple[str, ...] = ()
    """The keys that mean nothing to dstrain."""

    @classmethod
    def of(cls, generation_kwargs: Mapping[str, Any]) -> Self:
        given = normalize_gen_kwargs(dict(generation_kwargs), default_max_gen_toks=0)
        samples = given.pop("do_sample")
        sampling: dict[str, Any] = {
            "temperature": float(given.pop("temperature", 0)) or 1.0,
            "top_p": given.pop("top_p", None) or 1.0,
            "top_k": max(given.pop("top_k", None) or 0, 0),
        }
        return cls(
            until=tuple(filter(None, given.pop("until"))),
            max_new_tokens=given.pop("max_gen_toks") or None,
            beams=given.pop("num_beams", 1),
            unknown=tuple(sorted(given)),
            **(sampling if samples else {}),
        )


@dataclass(frozen=True)
class Query(Example):
    """A context in `prompt` with its continuations in `choices`, or for `ROLLING` a whole text there."""

    key: int = 0
    """Keys the random draws. It depends on the task and its row, and not on what else is asked."""
    decoding: TaskDecoding = TaskDecoding()
    """For `GENERATION`: what the task asks for."""
