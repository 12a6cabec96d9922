"""A tokenised data set with random access, backed by the token cache."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import zip_longest
from typing import Literal

import numpy as np
import xxhash

from dstrain.config.data import DataConfig, Source
from dstrain.data.cache.entry import Entry
from dstrain.data.cache.store import cache_folder, cached_entry
from dstrain.data.example import Example
from dstrain.data.fitting import Limits
from dstrain.data.reading import Reader
from dstrain.data.sampling import capped, held_out, quotas
from dstrain.data.tally import UNFIT, WARNED
from dstrain.data.text import takes_text
from dstrain.data.tokens import Layout, Tokens
from dstrain.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Portion:
    """The examples that a corpus takes from one source."""

    source: Source
    """The source's path and reading settings."""
    entry: Entry
    """The token cache's entry, with all the tokenised examples of the source."""
    chosen: np.ndarray
    """The indices in `entry` of the examples that are taken, in order."""
    counts: dict[str, int]
    """How many of the source's examples were skipped, added, dropped, cut or left out, by reason."""

    def __len__(self) -> int:
        return len(self.chosen)

    def column(self, name: str) -> np.ndarray:
        """Return one field of `cache.entry.INDEX` for each chosen example."""
        return self.entry.index[name][self.chosen]


class Corpus:
    """The tokenised examples of one or more sources, concatenated. `corpus[index]` gives a `Tokens`."""

    def __init__(self, portions: Sequence[Portion], weighted: bool = True) -> None:
        self.counts = sum((Counter(portion.counts) for portion in portions), Counter[str]())
        self.portions = [portion for portion in portions if len(portion)]
        self.sizes = [len(portion) for portion in self.portions]
        self.quotas = quotas(self.sizes, [p.source.weight if weighted else None for p in self.portions])
        """The number of examples that an epoch takes from each portion."""
        self.starts = np.cumsum([0, *self.sizes[:-1]])
        self.lengths = self.column("length")
        """Each example's number of tokens."""

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Tokens:
        entry, number = self._locate(index)
        return entry[number]

    def example(self, index: int) -> Example:
        """Return the example at `index` as text, untruncated and without its `row`."""
        entry, number = self._locate(index)
        return entry.example(number)

    def column(self, name: str) -> np.ndarray:
        """Return one field of `cache.entry.INDEX` for every example."""
        return np.concatenate([portion.column(name) for portion in self.portions])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokens, their order and the mixture's shares. File names do not affect it."""
        digest = xxhash.xxh3_128(self.column("digest").tobytes())
        if self.quotas != self.sizes:
            digest.update(repr([self.sizes, self.quotas]).encode())
        return digest.hexdigest()

    @property
    def summary(self) -> str:
        """One line for the user: how many examples there are, and how many were cut or dropped."""
        notes = [f"{count:,} {reason}" for reason, count in self.counts.most_common()]
        return "; ".join([f"{len(self):,} example{'s' * (len(self) != 1)}", *notes])

    def used_ids(self) -> np.ndarray:
        """Return the sorted token ids that occur in the corpus."""
        return reduce(np.union1d, [portion.entry.used_ids(portion.chosen) for portion in self.portions])

    def first_indices(self, count: int) -> list[int]:
        """Return up to `count` indices, taken round-robin from the start of each source."""
        return self._round_robin([range(size) for size in self.sizes], count)

    def first_examples(self, count: int) -> list[Example]:
        """Return up to `count` examples to generate from, as `first_indices` would but without plain text."""
        prompted = [np.flatnonzero(~portion.column("is_text")) for portion in self.portions]
        return [self.example(index) for index in self._round_robin(prompted, count)]

    def first_cut(self, count: int) -> list[int]:
        """Return up to `count` indices of truncated examples, taken from each source in turn."""
        return self._round_robin([np.flatnonzero(p.column("is_cut")) for p in self.portions], count)

    def _round_robin(self, places: Sequence[range | np.ndarray], count: int) -> list[int]:
        """Return the indices of the first `count` examples, taken in turn from each portion's `places`."""
        firsts = [
            [int(start + place) for place in own[:count]]
            for start, own in zip(self.starts, places, strict=True)
        ]
        return [index for turn in zip_longest(*firsts) for index in turn if index is not None][:count]

    def _locate(self, index: int) -> tuple[Entry, int]:
        index = range(len(self))[index]
        number = int(self.starts.searchsorted(index, side="right")) - 1
        portion = self.portions[number]
        return portion.entry, portion.chosen[index - self.starts[number]]


def load_corpora(data: DataConfig, layout: Layout, max_length: int) -> tuple[Corpus, Corpus | None]:
    """Tokenise a config's training and validation data, or read them from the token cache.

    Args:
        data: The config's `data` section.
        layout: The method's `Layout`, which turns examples into tokens.
        max_length: The most tokens in an example. `data.overlong` decides what happens to longer ones.

    Returns:
        The training `Corpus`, and the validation `Corpus` or None.

    Example:
        >>> from dstrain.config.loading import load_config
        >>> from dstrain.data.corpus import load_corpora
        >>> layout = dstrain.load("FacebookAI/xlm-roberta-base").method.layout
        >>> train, valid = load_corpora(load_config("my.yaml").data, layout, max_length=32)
        >>> len(train), valid
        (16, None)
    """
    limits = Limits(max_length, data.max_response_length, data.overlong, data.truncation or "keep_task")
    # Find all sources before reading any, so that a misspelt name does not wait for the tokeniser.
    train_readers, valid_readers = _readers(data, "train", layout), _readers(data, "valid", layout)
    train = [_portion(reader, data, layout, limits) for reader in train_readers]
    valid = [_portion(reader, data, layout, limits) for reader in valid_readers]
    _report_layouts([*train, *valid])
    if data.valid_fraction:
        train, valid = _hold_out(train, data.valid_fraction, data.seed)
    return Corpus(train), Corpus(valid, weighted=False) if valid else None


def _readers(data: DataConfig, purpose: Literal["train", "valid"], layout: Layout) -> list[Reader]:
    return [Reader(source, purpose, takes_text=takes_text(layout)) for source in data.sources(purpose)]


def _portion(reader: Reader, data: DataConfig, layout: Layout, limits: Limits) -> Portion:
    source = reader.source
    entry = cached_entry(reader, layout, limits, cache_folder(data.cache_dir), data.workers)
    tally = entry.manifest.tally
    counts = dict(tally.counts)
    if not len(entry):
        reasons = tally.summary
        advice = " Raise data.max_length, or lower data.max_response_length." * ("length" in reasons)
        advice += "".join(f" {first}" for first in tally.samples.get(UNFIT, [])[:1])
        raise UserError(f"{source.path} has no row to train on ({reasons}).{advice}")
    for warning in entry.manifest.warnings:
        log.warning("%s: %s", source.path, warning)
    for reason in filter(counts.__contains__, WARNED):
        log.warning(
            "%s: %s %s. The first is %s", source.path, f"{counts[reason]:,}", reason, tally.samples[reason][0]
        )
    chosen = capped(entry.index["task"], source.max_per_task, source.max_examples, data.seed)
    if len(chosen) < len(entry):
        counts["left out by a cap"] = len(entry) - len(chosen)
    return Portion(source, entry, chosen, counts)


def _report_layouts(portions: list[Portion]) -> None:
    """Log one line for each row layout rather than each source, since a mixture can have hundreds."""
    paths = defaultdict(list)
    for portion in portions:
        paths["; ".join(portion.entry.manifest.layouts)].append(portion.source.path)
    for layout, (first, *others) in paths.items():
        log.info("%s: read as %s", first + f" and {len(others)} more" * bool(others), layout)


def _hold_out(portions: list[Portion], fraction: float, seed: int) -> tuple[list[Portion], list[Portion]]:
    train, valid = [], []
    masks = held_out([portion.column("prompt_digest") for portion in portions], fraction, seed)
    for portion, is_held in zip(portions, masks, strict=True):
        if is_held.all():
            raise UserError(
                f"data.valid_fraction holds out all of {portion.source.path}. "
                "Lower it, or try another data.seed."
            )
        counts = portion.counts | {"held out for validation": int(is_held.sum())}
        train.append(replace(portion, chosen=portion.chosen[~is_held], counts=counts))
        valid.append(replace(portion, chosen=portion.chosen[is_held], counts={}))
    return train, valid
