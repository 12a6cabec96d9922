"""Turn each row into an example by its own column names, so that a file may mix several layouts."""

from collections.abc import Callable
from functools import lru_cache
from string import Formatter
from typing import Any

from dstrain.config.data import TEXT, Source, setting
from dstrain.data.example import Example, Message, TaskCard
from dstrain.data.formats.record import BadRow
from dstrain.data.rows.cells import ABSENT, as_text, as_texts, is_blank, lookup, normal, structured
from dstrain.data.rows.columns import (
    Ambiguous,
    Fields,
    Unrecognised,
    is_optional_input,
    known_columns,
    recognise,
)
from dstrain.data.rows.conversation import as_messages, is_conversation, last_exchange
from dstrain.data.text import NOT_TAKEN

Row = dict[str, Any]

_READERS: dict[str, Callable[[Any, str], Any]] = {
    "system": as_text,
    "history": as_messages,
    "task": as_text,
    "choices": as_texts,
    "references": as_texts,
}


class Interpreter:
    """Converts one source's rows to `Example`s, and collects notes for the user on how it read them.

    Only the direction of translation pairs carries over from row to row: the first pair decides it, unless
    the source sets `languages`.
    """

    def __init__(self, source: Source, need_response: bool, takes_text: bool = True) -> None:
        self._source = source
        self.need_response = need_response
        self._takes_text = takes_text
        self._known = known_columns(source) | ({TEXT} if need_response else set())
        self._template = list(Formatter().parse(source.template or ""))
        self._has_form = bool(source.template) or source.columns.text not in (None, "none")
        """Whether a template or a text column says what a row is, so that no pair is assumed."""
        self._fields = lru_cache(maxsize=1024)(self._recognise)
        self._languages: tuple[str, ...] = ()
        self.layouts: dict[str, None] = {}
        """The descriptions of the first few column mappings, as an ordered set."""
        self.warnings: list[str] = []

    def is_known(self, column: str) -> bool:
        """Return whether a column name is a usual one, or one that the source's settings mention."""
        return normal(column) in self._known

    def example(self, row: Row, origin: str, card: TaskCard | None) -> Example:
        """Convert the row at `origin`, or raise `BadRow`. `card` is its task's, if the file gave one."""
        self._languages = self._languages or self._direction(row)
        fields = self._fields(tuple(row), self._languages)
        extras = {part: _READERS[part](lookup(row, name), name) for part, name in fields.optional.items()}
        task = extras.get("task") or self._source.task
        if fields.text:
            text = as_text(self._required(row, fields.text), fields.text)
            return Example("", text, task=task, origin=origin, row=row, is_text=True)
        references = extras.get("references", ())
        turns = [Message("system", extras["system"])] if "system" in extras else []
        turns += extras.get("history", [])
        if fields.messages:
            turns += as_messages(self._required(row, fields.messages), fields.messages)
        else:
            turns += self._asking(row, fields)
            answering, alternatives = self._answering(row, fields, references)
            turns, references = turns + answering, references or alternatives
        history, asked, response = last_exchange(turns, self.need_response)
        if fields.definition and not card:
            card = TaskCard(self._joined(row[fields.definition], fields.definition))
        return Example(
            card.prompt(asked) if card and fields.definition else asked,
            response,
            history,
            task=task,
            choices=extras.get("choices", ()),
            references=references,
            card=card,
            instance=asked if card else "",
            origin=origin,
            row=row,
        )

    def _recognise(self, keys: tuple[str, ...], languages: tuple[str, ...]) -> Fields:
        given = self._source.columns.model_dump(exclude_none=True)
        if languages:
            within = "translation." if "translation" in map(normal, keys) else ""
            given = {"prompt": within + languages[0], "response": within + languages[1]} | given
        elif self._source.header is False and keys in (("1",), ("1", "2")) and not self._has_form:
            given = dict(zip(("prompt", "response"), keys, strict=False)) | given
        fields = recognise(keys, self._source, given, self.need_response)
        if fields.text and not self._takes_text:
            raise Unrecognised(NOT_TAKEN)
        if len(self.layouts) < 8:
            if fields.warning and fields.warning not in self.warnings:
                self.warnings.append(fields.warning)
            self.layouts[fields.description] = None
        return fields

    def _direction(self, row: Row) -> tuple[str, ...]:
        """Return the row's source and target languages, or () if it is no translation pair."""
        source = self._source
        pair = structured(row.get("translation", row.get("Translation")))
        names = list(pair) if isinstance(pair, dict) else []
        if source.languages:
            ways = [(a, b) for a in names or row for b in names or row if f"{a}-{b}" == source.languages]
            first, _, second = source.languages.partition("-")
            return ways[0] if ways else (first, second)
        if not names or source.columns.prompt or source.columns.response or self._has_form:
            return ()
        if len(names) != 2:
            raise Ambiguous(
                f"the translation has the languages {', '.join(names)}. "
                f"Set the direction, such as {setting('languages', f'{names[0]}-{names[-1]}')}."
            )
        self.warnings.append(
            f"translating {names[0]} into {names[1]}, the order of the first row. "
            f"For the other way, set {setting('languages', f'{names[1]}-{names[0]}')}."
        )
        return tuple(names)

    def _asking(self, row: Row, fields: Fields) -> list[Message]:
        inputs = {column: self._joined(lookup(row, column), column) for column in fields.inputs}
        inputs = {column: text for column, text in inputs.items() if text.strip()}
        if self._template or not fields.prompt:
            if inputs and not self._source.columns.input:
                raise Ambiguous(
                    f"the template leaves out '{min(inputs)}'. Add {{{min(inputs)}}} to it, "
                    f"or set {setting('columns.input', 'none')}."
                )
            prompt = self._fill_template(row)
        elif is_conversation(value := self._required(row, fields.prompt)):
            return as_messages(value, fields.prompt) + [Message("user", text) for text in inputs.values()]
        else:
            prompt = as_text(value, fields.prompt)
        return [Message("user", "\n\n".join(filter(None, [prompt, *inputs.values()])))]

    def _answering(
        self, row: Row, fields: Fields, references: tuple[str, ...]
    ) -> tuple[list[Message], tuple[str, ...]]:
        """Return the assistant's turns, and all the answers if the response cell lists several."""
        column = fields.response or "references"
        value = lookup(row, column) if fields.response else None
        if is_conversation(value):
            return as_messages(value, column), ()
        listed = as_texts(value, column) if isinstance(value, list | dict) else ()
        if value is None or value is ABSENT or isinstance(value, list | dict):
            value = next(iter(listed or references), None)
        if value is None and self.need_response:
            self._required(row, column)
            raise BadRow(f"'{column}' lists no answer.")
        return [] if value is None else [Message("assistant", as_text(value, column))], listed

    def _fill_template(self, row: Row) -> str:
        pieces = []
        for literal, column, _, _ in self._template:
            value = lookup(row, column) if column else None
            if column and value is ABSENT and not is_optional_input(column):
                raise BadRow(f"the template uses '{column}', but the columns are: {', '.join(row)}.")
            pieces += [literal, self._joined(value, column or "")]
        return "".join(pieces)

    @staticmethod
    def _joined(value: Any, column: str) -> str:
        return "\n".join(as_texts(value, column)) if isinstance(value, list) else as_text(value, column)

    @staticmethod
    def _required(row: Row, column: str) -> Any:
        value = lookup(row, column)
        if value is ABSENT:
            raise BadRow(f"the row has no '{column}'. Its columns are: {', '.join(row)}.")
        if is_blank(value) and not isinstance(value, str):
            raise BadRow(f"'{column}' has no value.")
        return value
