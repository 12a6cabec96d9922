"""Read a source as `Example`s. Every command reads users' data through this module."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from dstrain.config.data import Source, setting, source_with
from dstrain.data.example import Example
from dstrain.data.formats.record import BadRow, Record
from dstrain.data.locate import Purpose
from dstrain.data.parts import find_parts
from dstrain.data.rows.cells import is_empty_row
from dstrain.data.rows.columns import Ambiguous, Unrecognised
from dstrain.data.rows.interpreter import Interpreter
from dstrain.data.tally import Tally
from dstrain.errors import UserError

SKIPPED = "skipped as malformed"
_UNWEIGHTED_RESPONSE = "left out: the last assistant turn has the weight 0"

log = logging.getLogger(__name__)


def read_examples(
    source: str | Source,
    *,
    need_response: bool = True,
    options: Mapping[str, Any] | None = None,
    purpose: Purpose = "test",
) -> Iterator[Example]:
    """Yield a source's examples in order, and then log any warnings and the number of skipped rows.

    Args:
        source: A file, a glob, a folder or a Hub name, or a `Source` with its settings.
        need_response: False to accept rows that have only a prompt, as for generation. Plain text is then
            refused.
        options: Reading settings, as in `--data-option`. They are ignored if `source` is a `Source`.
        purpose: Chooses the split where the source has several and names none.
    """
    if not isinstance(source, Source):
        source = source_with(str(source), dict(options or {}))
    reader = Reader(source, purpose, need_response)
    is_empty = True
    for example in reader:
        if need_response and not example.weight:
            reader.tally.add(_UNWEIGHTED_RESPONSE, example.origin)
        else:
            is_empty = False
            yield example
    if is_empty:
        raise UserError(f"{source.path} has no row to use ({reader.tally.summary}).")
    for warning in reader.interpreter.warnings:
        log.warning("%s: %s", source.path, warning)
    for reason, count in reader.tally.counts.items():
        log.warning(
            "%s: %s %s. The first is %s", source.path, f"{count:,}", reason, reader.tally.samples[reason][0]
        )


class Reader:
    """An iterable of a source's examples, which records how the rows were read and which were skipped.

    Each iteration reads the files again, and resets `tally`. Without `takes_text`, plain text is a bad row.
    """

    def __init__(
        self, source: Source, purpose: Purpose, need_response: bool = True, takes_text: bool = True
    ) -> None:
        self.source = source
        self.parts = find_parts(source, purpose)
        self.interpreter = Interpreter(source, need_response, takes_text)
        self.tally = Tally()
        self._takes_text = takes_text

    def resumed(self, languages: tuple[str, ...]) -> Self:
        """Return a reader for rows further on, with a tally of its own, that translates in this direction."""
        reader = copy(self)
        reader.interpreter = Interpreter(self.source, self.interpreter.need_response, self._takes_text)
        reader.interpreter.layouts, reader.interpreter.languages = dict(self.interpreter.layouts), languages
        reader.tally = reader.interpreter.tally
        return reader

    @property
    def reads_whole(self) -> bool:
        """Whether a row's example depends on other rows, so that the source cannot be read in shards."""
        return bool(self.source.first_per_task or self.source.label_choices)

    def examples(self, records: Iterable[Record]) -> Iterator[Example]:
        """Yield the examples of some of the source's rows, without `first_per_task` or `label_choices`."""
        return filter(None, map(self._example, records))

    def __iter__(self) -> Iterator[Example]:
        self.tally = self.interpreter.tally = Tally()
        per_task: Counter[str | None] = Counter()
        for example in self._every_example():
            per_task[example.task] += 1
            if per_task[example.task] <= (self.source.first_per_task or per_task[example.task]):
                yield self._with_labels(example) if self.source.label_choices else example
        if SKIPPED in self.tally.counts and not per_task:
            raise UserError(f"{self.source.path} has only bad rows. {self.tally.samples[SKIPPED][0]}")
        if self.tally.counts and not per_task:
            raise UserError(f"{self.source.path} has no row to use ({self.tally.summary}).")
        if not per_task:
            raise UserError(f"{self.source.path} is empty: it has no rows of data.")

    def _every_example(self) -> Iterator[Example]:
        blocks = (block for part in self.parts for block in part.blocks(self.interpreter))
        return self.examples(record for block in blocks for record in block.records())

    @cached_property
    def _labels(self) -> dict[str | None, tuple[str, ...]]:
        """The sorted responses of each task that has few enough, from a pass over all the rows."""
        most, seen = self.source.label_choices or 0, defaultdict[str | None, set[str]](set)
        for example in self.resumed(self.interpreter.languages)._every_example():
            label = (example.response or "").strip()
            if label and example.weight and not example.is_text and len(seen[example.task]) <= most:
                seen[example.task].add(label)
        return {task: tuple(sorted(labels)) for task, labels in seen.items() if 2 <= len(labels) <= most}

    def _with_labels(self, example: Example) -> Example:
        if example.choices or example.is_text or not (labels := self._labels.get(example.task)):
            return example
        # The row has them too, so that saved predictions can be scored again without the other rows.
        return replace(example, choices=labels, row={**example.row, "choices": list(labels)})

    def _example(self, record: Record) -> Example | None:
        try:
            if isinstance(record.row, BadRow):
                raise record.row
            if is_empty_row(record.row):
                return None
            return self.interpreter.example(record.row, record.origin, record.card)
        except BadRow as problem:
            if self.source.skip_bad_rows and not isinstance(problem, Ambiguous):
                self.tally.add(SKIPPED, record.origin, str(problem))
                return None
            raise UserError(f"{record.origin}: {problem}{self._offer_to_skip(problem)}") from None

    def _offer_to_skip(self, problem: BadRow) -> str:
        concerns_every_row = isinstance(problem, Unrecognised) and not self.interpreter.layouts
        if concerns_every_row or isinstance(problem, Ambiguous):
            return ""
        return f" To skip bad rows, set {setting('skip_bad_rows', 'true')}."
