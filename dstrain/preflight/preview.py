"""What a config would train on, worked out without loading any weights."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from dstrain.data.batches import MicroBatch
from dstrain.data.bin_packing import balance
from dstrain.data.corpus import Corpus
from dstrain.models.attention.packing import Packing
from dstrain.training.spec import RunSpec

STEPS_SAMPLED = 20
HISTOGRAM_BINS = 10


@dataclass(frozen=True)
class SourceReport:
    """What one data source contributes to a run, and how its rows were read."""

    purpose: str
    """What the source is used for: "train" or "valid"."""
    path: str
    """The source's file, glob, folder or Hub name."""
    files: list[str]
    """The names of the files, or of the Hub split, that were read."""
    layouts: list[str]
    """How columns were mapped to examples, such as `instruction + input -> output`."""
    examples: int
    """The number of examples that are used, after drops, caps and the hold-out."""
    tasks: int
    """The number of named tasks among those examples."""
    share: float
    """The source's share of the examples in an epoch, from 0 to 1."""
    passes: float
    """How many times an epoch draws each of the source's examples, on average."""
    counts: dict[str, int]
    """The number of examples that were skipped, added, dropped, truncated or left out, by reason."""
    samples: dict[str, list[str]]
    """The locations of the first few that were skipped, added, dropped or truncated, by reason."""


@dataclass(frozen=True)
class SampleCut:
    """A place where truncation took something out of a `Sample`."""

    place: int
    """The number of the sample's tokens that come before it."""
    part: str
    """What was cut: `turns`, `context`, `prompt`, `response`, or the end of a `conversation`."""
    size: int
    """How much was cut: a number of turns for the part `turns`, and otherwise of tokens."""


@dataclass(frozen=True)
class Sample:
    """One training example, token by token, as the model would see it."""

    origin: str
    """Where the row is, such as `train.jsonl, line 7`."""
    pieces: list[str]
    """Each token's text."""
    weights: list[float]
    """Each token's weight in the loss. A token of weight 0 is not scored."""
    masked: list[bool] | None
    """Whether each token is masked in one draw of the method's noise, or None if the method masks none."""
    cuts: list[SampleCut] = field(default_factory=list)
    """Where the example was truncated, in order."""


@dataclass(frozen=True)
class Lengths:
    """The distribution of the training examples' lengths, in tokens and after truncation."""

    tokens: int
    """The sum over all examples."""
    median: int
    """The median length."""
    p95: int
    """The 95th percentile of the lengths."""
    longest: int
    """The length of the longest example."""
    limit: int
    """The `data.max_length` in effect."""
    mean_prompt: float
    """The mean number of prompt tokens, without special tokens or a chat template's text."""
    mean_response: float
    """The mean number of response tokens, without the token that ends a response."""
    prompt_to_response: float
    """The ratio of `mean_prompt` to `mean_response`."""
    histogram: list[tuple[int, int, int]]
    """For each bin, its shortest length, its longest length and its number of examples."""


@dataclass(frozen=True)
class Steps:
    """The number of a run's steps, and their size and packing as measured on the first few."""

    per_epoch: int
    """The number of steps in an epoch."""
    total: int
    """The number of steps in the run."""
    ranks: int
    """The number of ranks that the packing was worked out for."""
    examples: float
    """The mean number of examples in a step, over all ranks."""
    tokens: float
    """The mean number of tokens in a step, over all ranks."""
    micro_batches: float
    """The mean number of micro-batches that each rank runs in a step."""
    packing: float
    """The share of real tokens in the packed rows that attention sees, from 0 to 1."""
    unpacked: float
    """What that share would be if each step were instead padded to its longest example."""
    balance: float
    """The ranks' mean tokens over the busiest rank's, from 0 to 1. At 1, no rank waits for another."""


@dataclass(frozen=True)
class Preview:
    """What a config would train on, as `dstrain preview` reports it."""

    sources: list[SourceReport]
    """A report on each training source, and then on each validation source."""
    samples: list[Sample]
    """The first training examples, taken from each source in turn."""
    lengths: Lengths
    """The distribution of the training examples' lengths."""
    steps: Steps
    """The number, size and packing of the steps."""
    truncated: list[Sample] = field(default_factory=list)
    """The first truncated training example, if there is one and none of `samples` is truncated."""


def preview_of(spec: RunSpec, examples: int, ranks: int) -> Preview:
    """Build a run's preview, with `examples` samples and with the packing worked out for `ranks` ranks."""
    sources = [*_sources("train", spec.train), *(_sources("valid", spec.valid) if spec.valid else ())]
    samples = _samples(spec, spec.train.first_indices(examples))
    is_shown = not samples or any(sample.cuts for sample in samples)
    truncated = [] if is_shown else _samples(spec, spec.train.first_cut(1))
    return Preview(sources, samples, _lengths(spec), _steps(spec, ranks), truncated)


def _sources(purpose: str, corpus: Corpus) -> Iterator[SourceReport]:
    epoch = sum(corpus.quotas)
    for portion, quota, own in zip(corpus.portions, corpus.quotas, corpus.statistics.portions, strict=True):
        manifest = portion.entry.manifest
        yield SourceReport(
            purpose,
            portion.source.path,
            manifest.parts,
            manifest.layouts,
            len(portion),
            own.tasks,
            quota / epoch,
            quota / len(portion),
            portion.counts,
            {reason: rows for reason, rows in manifest.tally.samples.items() if reason in portion.counts},
        )


def _samples(spec: RunSpec, indices: Sequence[int]) -> list[Sample]:
    method, samples = spec.method, []
    for slot, index in enumerate(indices):
        tokens, example = spec.train[index], spec.train.example(index)
        # `bilevel` puts its instruction before the prompt, after the truncation.
        prefix: range = getattr(tokens, "prefix", range(0))
        cuts = [
            SampleCut(place + len(prefix) * (place >= prefix.start), part, size)
            for place, part, size in example.cuts
        ]
        masked = method.masked(MicroBatch([tokens], [slot], spec.config.train.seed, step=1))
        samples.append(
            Sample(
                example.origin,
                list(_pieces(method.architecture.tokenizer.stock, tokens.ids.tolist())),
                method.token_weights(tokens).tolist(),
                None if masked is None else masked[: len(tokens)].tolist(),
                cuts,
            )
        )
    return samples


def _pieces(tokenizer: Any, ids: Sequence[int]) -> Iterator[str]:
    """Yield the text that each token adds. A character that spans several tokens goes to the last."""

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
    statistics = spec.train.statistics
    lengths, counts = np.array(list(statistics.lengths.items())).T
    prompt, response = (
        total / len(spec.train) for total in (statistics.prompt_tokens, statistics.response_tokens)
    )
    median, p95, p99 = np.percentile(lengths, [50, 95, 99], method="inverted_cdf", weights=counts).tolist()
    return Lengths(
        tokens=int(lengths @ counts),
        median=median,
        p95=p95,
        longest=statistics.longest,
        limit=spec.method.max_length,
        mean_prompt=prompt,
        mean_response=response,
        prompt_to_response=prompt / response,
        histogram=_histogram(lengths, counts, p99),
    )


def _histogram(lengths: np.ndarray, examples: np.ndarray, usual_most: int) -> list[tuple[int, int, int]]:
    """Count examples in even bins up to `usual_most`. The tail joins the last, to keep the bins narrow."""
    shortest = int(lengths.min())
    firsts = range(shortest, usual_most + 1, math.ceil((usual_most + 1 - shortest) / HISTOGRAM_BINS))
    edges = [*firsts, int(lengths.max()) + 1]
    counts = np.histogram(lengths, edges, weights=examples)[0].tolist()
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
