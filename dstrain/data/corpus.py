"""A tokenised data set with random access, backed by the token cache."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from itertools import accumulate, islice, zip_longest
from typing import Literal

import numpy as np

from dstrain.config.data import DataConfig
from dstrain.data.cache.arrays import BLOCK, Damaged, StoredArray
from dstrain.data.cache.derived import Derived
from dstrain.data.cache.entry import Entry
from dstrain.data.cache.store import cache_folder, cached_entries
from dstrain.data.example import Example
from dstrain.data.fitting import Limits
from dstrain.data.portion import Portion
from dstrain.data.reading import Reader
from dstrain.data.sampling import quotas
from dstrain.data.selection import hold_out, within_caps
from dstrain.data.source_notes import check_usable, report_sources
from dstrain.data.statistics import Statistics, gather_statistics
from dstrain.data.text import takes_text
from dstrain.data.tokens import Layout, Tokens

MOST_IN_MEMORY = 250_000
"""Up to this many examples, each start works out the caps, the hold-out and the statistics for itself."""


class Corpus:
    """The tokenised examples of one or more sources, concatenated. `corpus[index]` gives a `Tokens`.

    It holds nothing for each example, unless `lengths` or `column` is used.
    """

    _derived = Derived()

    def __init__(self, portions: Sequence[Portion], weighted: bool = True) -> None:
        self.counts = Counter[str]()
        for portion in portions:
            self.counts.update(+Counter(portion.counts))
        self.portions = [portion for portion in portions if len(portion)]
        self.sizes = [len(portion) for portion in self.portions]
        self.quotas = quotas(self.sizes, [p.source.weight if weighted else None for p in self.portions])
        """The number of examples that an epoch takes from each portion."""
        self._bounds = list(accumulate(self.sizes, initial=0))
        self.starts = np.cumsum([0, *self.sizes[:-1]])

    def __len__(self) -> int:
        return self._bounds[-1]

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
    def lengths(self) -> np.ndarray:
        """Each example's number of tokens. A subclass whose examples have other lengths assigns it."""
        [lengths] = self._derived.arrays(
            "the lengths",
            lambda: [(rows["length"] for p in self.portions for _, rows in p.blocks())],
            np.int32,
        )
        return np.asarray(lengths)

    def lengths_at(self, indices: np.ndarray) -> np.ndarray:
        """Return `lengths[indices]`, without reading the rest."""
        if "lengths" in vars(self):
            return self.lengths[indices]
        lengths, numbers = np.empty(len(indices), np.int32), self.starts.searchsorted(indices, "right") - 1
        for number in np.unique(numbers):
            is_own = numbers == number
            lengths[is_own] = self.portions[number].rows(indices[is_own] - self.starts[number])["length"]
        return lengths

    @cached_property
    def statistics(self) -> Statistics:
        """Counts over all the examples. A large corpus has them from the token cache."""
        shares = repr([self.sizes, self.quotas]) if self.quotas != self.sizes else ""
        if "lengths" in vars(self):
            return gather_statistics(self.portions, shares, self.lengths)
        gathered = self._derived.given(shares).value(
            "the data's statistics", lambda: gather_statistics(self.portions, shares, None).model_dump()
        )
        return Statistics.model_validate(gathered)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokens, their order and the mixture's shares. File names do not affect it."""
        return self.statistics.digest

    @property
    def summary(self) -> str:
        """One line for the user: how many examples there are, and how many were cut or dropped."""
        notes = [f"{count:,} {reason}" for reason, count in self.counts.most_common()]
        return "; ".join([f"{len(self):,} example{'s' * (len(self) != 1)}", *notes])

    def used_ids(self) -> np.ndarray:
        """Return the sorted token ids that occur in the corpus."""
        blocks = (
            portion.entry.used_ids(portion.numbers(slice(start, start + BLOCK)))
            for portion in self.portions
            for start in range(0, len(portion), BLOCK)
        )
        return np.array(self._derived.value("the used tokens", lambda: reduce(np.union1d, blocks).tolist()))

    def verify(self) -> None:
        """Check all that the corpus has on disk. Damage raises `Damaged`, and the next load mends it all."""
        stored = [p.selection for p in self.portions if isinstance(p.selection, StoredArray)]
        found = []
        for verify in [*(own.verify for own in stored), *(p.entry.verify for p in self.portions)]:
            try:
                verify()
            except Damaged as damage:
                found.append(damage)
        if found:
            raise found[0]

    def first_indices(self, count: int) -> list[int]:
        """Return up to `count` indices, taken round-robin from the start of each source."""
        return self._round_robin([iter(range(size)) for size in self.sizes], count)

    def first_examples(self, count: int) -> list[Example]:
        """Return up to `count` examples to generate from, as `first_indices` would but without plain text."""
        prompted = [
            islice(_places(portion, lambda rows: ~rows["is_text"]), len(portion) - own.texts)
            for portion, own in zip(self.portions, self.statistics.portions, strict=True)
        ]
        return [self.example(index) for index in self._round_robin(prompted, count)]

    def first_cut(self, count: int) -> list[int]:
        """Return up to `count` indices of truncated examples, taken from each source in turn."""
        cut = [
            islice(_places(portion, lambda rows: rows["is_cut"]), own.cut)
            for portion, own in zip(self.portions, self.statistics.portions, strict=True)
        ]
        return self._round_robin(cut, count)

    def _round_robin(self, places: Sequence[Iterator[int]], count: int) -> list[int]:
        """Return the indices of the first `count` examples, taken in turn from each portion's `places`."""
        turns = (zip(self._bounds, turn, strict=False) for turn in zip_longest(*places))
        indices = (start + place for turn in turns for start, place in turn if place is not None)
        return list(islice(indices, max(count, 0)))

    def _locate(self, index: int) -> tuple[Entry, int]:
        index = range(len(self))[index]
        number = bisect_right(self._bounds, index) - 1
        portion = self.portions[number]
        return portion.entry, portion.selection[index - self._bounds[number]]


def _places(portion: Portion, is_wanted: Callable[[np.ndarray], np.ndarray]) -> Iterator[int]:
    """Yield the places of the wanted examples. It reads little at first, as a few are usually enough."""
    start = 0
    while start < len(portion):
        stop = start + min(max(start, 256), BLOCK)
        yield from map(int, start + np.flatnonzero(is_wanted(portion.rows(slice(start, stop)))))
        start = stop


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
    # Find all sources before reading any, so that a misspelt name does not wait for the tokeniser.
    train_readers, valid_readers = _readers(data, "train", layout), _readers(data, "valid", layout)
    readers, cache = [*train_readers, *valid_readers], cache_folder(data.cache_dir)
    entries = cached_entries(readers, layout, limits_of(data, max_length), cache, data.workers)
    portions = [
        Portion(reader.source, entry, range(len(entry)), dict(entry.manifest.tally.counts))
        for reader, entry in zip(readers, entries, strict=True)
    ]
    for portion in portions:
        check_usable(portion)
    report_sources(portions)
    stored = Derived(cache if sum(map(len, entries)) > MOST_IN_MEMORY else None)
    train, of_train = within_caps(portions[: len(train_readers)], data, stored)
    valid, of_valid = within_caps(portions[len(train_readers) :], data, stored)
    if data.valid_fraction:
        split = of_train.given(data.valid_fraction, data.seed)
        train, valid = hold_out(train, data.valid_fraction, data.seed, split)
        of_train, of_valid = split.given("train"), split.given("valid")
    validation = _corpus(valid, of_valid, weighted=False) if valid else None
    return _corpus(train, of_train, weighted=True), validation


def limits_of(data: DataConfig, max_length: int) -> Limits:
    """Return the length limits that a config's `data` section sets."""
    return Limits(max_length, data.max_response_length, data.overlong, data.truncation or "keep_task")


def _readers(data: DataConfig, purpose: Literal["train", "valid"], layout: Layout) -> list[Reader]:
    return [Reader(source, purpose, takes_text=takes_text(layout)) for source in data.sources(purpose)]


def _corpus(portions: Sequence[Portion], derived: Derived, weighted: bool) -> Corpus:
    corpus = Corpus(portions, weighted)
    corpus._derived = derived
    return corpus
