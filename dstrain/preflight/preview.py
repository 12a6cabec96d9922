"""What a config would train on, worked out without loading any weights."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from dstrain.data.batches import MicroBatch
from dstrain.data.corpus import Corpus, Portion
from dstrain.data.packing import balance
from dstrain.models.attention.packing import Packing
from dstrain.training.spec import RunSpec

STEPS_SAMPLED = 20
HISTOGRAM_BINS = 10


@dataclass(frozen=True)
class SourceReport:
    purpose: str
    path: str
    files: list[str]
    layouts: list[str]
    examples: int
    tasks: int
    share: float
    """Of the examples in an epoch."""
    passes: float
    """Over this source, in an epoch."""
    counts: dict[str, int]
    """The rows that were skipped, dropped, cut or left out, by reason."""
    samples: dict[str, list[str]]


@dataclass(frozen=True)
class Sample:
    origin: str
    pieces: list[str]
    """Each token's text."""
    weights: list[float]
    masked: list[bool] | None
    """One draw of the method's noise, if it has any."""


@dataclass(frozen=True)
class Lengths:
    tokens: int
    median: int
    p95: int
    longest: int
    limit: int
    mean_prompt: float
    mean_response: float
    prompt_to_response: float
    histogram: list[tuple[int, int, int]]
    """Shortest length, longest length, and examples."""


@dataclass(frozen=True)
class Steps:
    per_epoch: int
    total: int
    ranks: int
    examples: float
    tokens: float
    micro_batches: float
    """On each rank."""
    packing: float
    """The share of real tokens in the rows that attention sees."""
    unpacked: float
    """The same, were each step padded to its longest example."""
    balance: float
    """The mean load of the ranks over that of the busiest."""


@dataclass(frozen=True)
class Preview:
    sources: list[SourceReport]
    samples: list[Sample]
    lengths: Lengths
    steps: Steps


def preview_of(spec: RunSpec, examples: int, ranks: int) -> Preview:
    sources = [*_sources("train", spec.train), *(_sources("valid", spec.valid) if spec.valid else ())]
    return Preview(sources, _samples(spec, examples), _lengths(spec), _steps(spec, ranks))


def _sources(purpose: str, corpus: Corpus) -> Iterator[SourceReport]:
    for portion, quota in zip(corpus.portions, corpus.quotas, strict=True):
        manifest = portion.entry.manifest
        yield SourceReport(
            purpose,
            portion.source.path,
            manifest.parts,
            manifest.layouts,
            len(portion),
            _count_tasks(portion),
            quota / sum(corpus.quotas),
            quota / len(portion),
            portion.counts,
            {reason: rows for reason, rows in manifest.tally.samples.items() if reason in portion.counts},
        )


def _count_tasks(portion: Portion) -> int:
    return sum(portion.entry.manifest.tasks[task] is not None for task in np.unique(portion.column("task")))


def _samples(spec: RunSpec, count: int) -> list[Sample]:
    method, samples = spec.method, []
    for slot, index in enumerate(spec.train.first_indices(count)):
        tokens = spec.train[index]
        masked = method.masked(MicroBatch([tokens], [slot], spec.config.train.seed, step=1))
        samples.append(
            Sample(
                spec.train.example(index).origin,
                list(_pieces(method.architecture.tokenizer.stock, tokens.ids.tolist())),
                method.token_weights(tokens).tolist(),
                None if masked is None else masked[: len(tokens)].tolist(),
            )
        )
    return samples


def _pieces(tokenizer: Any, ids: Sequence[int]) -> Iterator[str]:
    """What each token adds to the text. A character of several tokens goes to the last of them."""

    def decode(start: int, stop: int) -> str:
        return tokenizer.decode(ids[start:stop], clean_up_tokenization_spaces=False)

    context, shown = 0, 0  # a token's spacing depends on the one before it
    for stop in range(1, len(ids) + 1):
        text = decode(context, stop)
        if text.endswith("\ufffd") and stop - shown < 4 and stop < len(ids):
            yield ""
            continue
        yield text.removeprefix(decode(context, shown))
        context, shown = shown, stop


def _lengths(spec: RunSpec) -> Lengths:
    lengths = spec.train.lengths
    prompt, response = (
        float(spec.train.column(name).mean()) for name in ("prompt_tokens", "response_tokens")
    )
    median, p95, p99 = np.percentile(lengths, [50, 95, 99], method="inverted_cdf").tolist()
    return Lengths(
        tokens=int(lengths.sum()),
        median=median,
        p95=p95,
        longest=int(lengths.max()),
        limit=spec.method.max_length,
        mean_prompt=prompt,
        mean_response=response,
        prompt_to_response=prompt / response,
        histogram=_histogram(lengths, p99),
    )


def _histogram(lengths: np.ndarray, usual_most: int) -> list[tuple[int, int, int]]:
    """Even bins as far as `usual_most`. The last takes the tail too, lest it flatten the rest."""
    shortest = int(lengths.min())
    firsts = range(shortest, usual_most + 1, math.ceil((usual_most + 1 - shortest) / HISTOGRAM_BINS))
    edges = [*firsts, int(lengths.max()) + 1]
    counts = np.histogram(lengths, edges)[0].tolist()
    return [(first, after - 1, count) for (first, after), count in zip(pairwise(edges), counts, strict=True)]


def _steps(spec: RunSpec, ranks: int) -> Steps:
    """Pack the first steps just as training does."""
    sampled = min(STEPS_SAMPLED, spec.order.steps_per_epoch)
    sums: Counter[str] = Counter()
    for step in range(1, sampled + 1):
        sums.update(_measure_step(spec, step, ranks))
    return Steps(
        spec.order.steps_per_epoch,
        spec.schedule.steps,
        ranks,
        examples=sums["examples"] / sampled,
        tokens=sums["tokens"] / sampled,
        micro_batches=sums["rounds"] / sampled,
        packing=sums["tokens"] / sums["packed"],
        unpacked=sums["tokens"] / sums["padded"],
        balance=sums["tokens"] / (sums["busiest"] * ranks),
    )


def _measure_step(spec: RunSpec, step: int, ranks: int) -> Counter[str]:
    examples = spec.step_source(step)
    lengths = [len(example) for example in examples]
    costs = [spec.method.cost(example) for example in examples]
    padded = len(lengths) * _attention_places([max(lengths)])
    sums = Counter(examples=len(lengths), tokens=sum(lengths), padded=padded)
    for bins in balance(costs, ranks, spec.config.train.micro_batch_tokens):
        loads = [[lengths[slot] for slot in slots] for slots in bins if slots]
        sums.update(rounds=1, packed=sum(map(_attention_places, loads)), busiest=max(map(sum, loads)))
    return sums


def _attention_places(lengths: list[int]) -> int:
    return Packing(lengths, torch.device("cpu")).rows.spans.numel()
