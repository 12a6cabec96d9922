"""Turn each row into an example by its own column names, so that a file may mix several layouts."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from string import Formatter
from typing import Any

from dstrain.config.data import TEXT, Source, setting
from dstrain.data import tally as reasons
from dstrain.data.example import Example, TaskCard
from dstrain.data.formats.record import BadRow
from dstrain.data.message import Message
from dstrain.data.rows import chat_columns
from dstrain.data.rows.answers import as_references, read_response
from dstrain.data.rows.cells import ABSENT, as_text, as_texts, is_blank, lookup, normal, structured
from dstrain.data.rows.columns import (
    Ambiguous,
    Fields,
    Unrecognised,
    is_optional_input,
    known_columns,
    recognise,
)
from dstrain.data.rows.conversation import as_messages, is_conversation, until_response
from dstrain.data.rows.message import unused_keys
from dstrain.data.tally import Tally
from dstrain.data.text import NOT_TAKEN

Row = dict[str, Any]
Passages = tuple[tuple[int, int], ...]

MOST_LAYOUTS = 8
_READERS: dict[str, Callable[[Any, str], Any]] = {
    "system": as_text,
    "history": as_messages,
    "task": as_text,
    "choices": as_texts,
    "references": as_references,
    "reasoning": as_text,
    "chat_template_kwargs": chat_columns.as_template_kwargs,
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
        columns, named = [column for _, column, _, _ in self._template if column], source.columns.input
        self._contexts = {column for column in columns if is_optional_input(column) or column == named}
        """The columns that are a context, where the template uses them."""
        self._has_form = bool(source.template) or source.columns.text not in (None, "none")
        """Whether a template or a text column says what a row is, so that no pair is assumed."""
        self._fields = lru_cache(maxsize=1024)(self._recognise)
        self.languages: tuple[str, ...] = ()
        """The direction of translation, once a row has set it."""
        self.layouts: dict[str, None] = {}
        """The descriptions of the first few column mappings, as an ordered set."""
        self.warnings: list[str] = []
        self.tally = Tally()
        """The rows that were left out, or that lost a part."""

    def is_known(self, column: str) -> bool:
        """Return whether a column name is a usual one, or one that the source's settings mention."""
        return normal(column) in self._known

    def example(self, row: Row, origin: str, card: TaskCard | None) -> Example | None:
        """Convert the row at `origin`, or raise `BadRow`. `card` is its task's, if the file gave one.

        A row whose response is not to be learnt gives None, and is counted in `tally`.
        """
        self.languages = self.languages or self._direction(row)
        fields = self._fields(tuple(row), self.languages)
        readable = {part: name for part, name in fields.optional.items() if part in _READERS}
        extras = {part: _READERS[part](lookup(row, name), name) for part, name in readable.items()}
        task = extras.get("task") or self._source.task
        if fields.text:
            text = as_text(self._required(row, fields.text), fields.text)
            return Example("", text, task=task, origin=origin, row=row, is_text=True)
        chat_columns.check_no_media(row, fields)
        turns, references, passages = self._turns(row, fields, extras)
        tools = self._tools(row, fields)
        kept = chat_columns.with_clean_calls(until_response(turns, self.need_response), tools)
        if self.need_response and (reason := self._unwanted(row, fields, kept)):
            self.tally.add(reason, origin)
            return None
        if turns[-1].role != kept[-1].role and not turns[-1].is_empty:
            self.tally.add(reasons.UNANSWERED, origin)
        if fields.definition and not card:
            card = TaskCard(self._joined(row[fields.definition], fields.definition))
        example = Example.from_messages(
            self._with_reasoning(kept, extras.get("reasoning", ""), origin),
            task=task,
            choices=extras.get("choices", ()),
            references=references,
            card=card,
            origin=origin,
            row=row,
            tools=tools,
            template_kwargs=extras.get("chat_template_kwargs", ""),
            passages=passages,
        )
        if not card:
            return example
        asked = example.prompt
        if not fields.definition:
            return replace(example, instance=asked)
        return replace(example, prompt=card.prompt(asked), instance=asked, passages=card.passages(asked))

    def _turns(
        self, row: Row, fields: Fields, extras: Row
    ) -> tuple[list[Message], tuple[str, ...], Passages]:
        """Return all the turns of a row, its right answers if it lists several, and its `passages`."""
        references = extras.get("references", ())
        turns = [Message("system", extras["system"])] if "system" in extras else []
        turns += extras.get("history", [])
        if not fields.messages:
            asking, passages = self._asking(row, fields)
        else:
            asking, passages = self._messages(self._required(row, fields.messages), fields.messages), ()
            if not fields.response or (asking and asking[-1].role == "assistant"):
                return turns + asking, references, ()
        answering, alternatives = self._answering(row, fields, references)
        if answering and answering[0].role in ("system", "user") and asking[-1:] and asking[-1] in answering:
            asking = []  # a preference pair's `chosen` often repeats the prompt
        if passages and any(turn.role == "user" for turn in answering):
            passages = ()  # the prompt is a later turn than the one that holds them
        return turns + asking + answering, references or alternatives, passages

    def _messages(self, value: Any, column: str) -> list[Message]:
        messages = as_messages(value := structured(value), column)
        unused = sorted({key for turn in value or () for key in unused_keys(turn)})
        if unused and len(self.layouts) < MOST_LAYOUTS:
            self.layouts[f"turns of {column} (not used: {ascii(', '.join(unused)[:200])[1:-1]})"] = None
        return messages

    def _tools(self, row: Row, fields: Fields) -> tuple[str, ...]:
        if self._source.columns.tools or not chat_columns.lists_other_tools(row, fields):
            return chat_columns.tools_of(row, fields)
        self.warn(f"'{fields.optional['tools']}' holds no JSON schemas, so it is not used.")
        return ()

    def warn(self, warning: str) -> None:
        """Note a warning for the user, unless it is noted already."""
        if warning not in self.warnings:
            self.warnings.append(warning)

    def _unwanted(self, row: Row, fields: Fields, turns: list[Message]) -> str | None:
        """Return the reason why none of the row is to be learnt, if there is one."""
        verdict = chat_columns.is_rejected(row, fields, turns[-1], named=bool(self._source.columns.label))
        if verdict is None:
            self.warn(chat_columns.DOUBTFUL_LABEL)
        if verdict:
            return reasons.REJECTED
        return None if any(turn.weight for turn in turns if turn.role == "assistant") else reasons.NO_WEIGHT

    def _with_reasoning(self, turns: list[Message], column: str, origin: str) -> list[Message]:
        """Give the response the reasoning of a `column`, and then apply the source's setting `reasoning`."""
        if column.strip() and turns[-1].role == "assistant":
            turns[-1] = turns[-1].changed(reasoning=column)
        if self._source.reasoning == "inline":
            return list(map(chat_columns.with_inline_reasoning, turns))
        if self._source.reasoning == "drop" and any(turn.reasoning for turn in turns):
            self.tally.add(reasons.DROPPED_REASONING, origin)
            return [turn.changed(reasoning="") for turn in turns]
        return turns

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
        if len(self.layouts) < MOST_LAYOUTS:
            if fields.warning:
                self.warn(fields.warning)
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

    def _asking(self, row: Row, fields: Fields) -> tuple[list[Message], Passages]:
        inputs = {column: self._joined(lookup(row, column), column) for column in fields.inputs}
        inputs = {column: text for column, text in inputs.items() if text.strip()}
        if self._template or not fields.prompt:
            if inputs and not self._source.columns.input:
                raise Ambiguous(
                    f"the template leaves out '{min(inputs)}'. Add {{{min(inputs)}}} to it, "
                    f"or set {setting('columns.input', 'none')}."
                )
            pieces = self._fill_template(row)
        elif is_conversation(value := self._required(row, fields.prompt)):
            turns = self._messages(value, fields.prompt)
            added = "\n\n".join(inputs.values())
            passages = ((len(added), 0),) if added and turns[-1].role == "user" else ()
            return turns + [Message("user", text) for text in inputs.values()], passages
        elif not inputs:
            return [Message("user", as_text(value, fields.prompt))], ()
        else:
            pieces = [(as_text(value, fields.prompt), False)]
        for text in inputs.values():
            pieces += [("\n\n" if any(piece for piece, _ in pieces) else "", False), (text, True)]
        return [Message("user", "".join([piece for piece, _ in pieces]))], _passages(pieces)

    def _answering(
        self, row: Row, fields: Fields, references: tuple[str, ...]
    ) -> tuple[list[Message], tuple[str, ...]]:
        """Return the assistant's turns, and all the answers if the response cell lists several."""
        column = fields.response or "references"
        value = lookup(row, column) if fields.response else None
        if isinstance(value, dict) and value.keys() & {"role", "from"}:
            value = [value]
        if is_conversation(value):
            return self._messages(value, column), ()
        response, listed = read_response(value, column, references, self._source, self.warn)
        if response is None and self.need_response:
            self._required(row, column)
            raise BadRow(f"'{column}' lists no answer.")
        return [] if response is None else [Message("assistant", response)], listed

    def _fill_template(self, row: Row) -> list[tuple[str, bool]]:
        """Return the pieces of the prompt, each with whether it is a context."""
        pieces = []
        for literal, column, _, _ in self._template:
            value = lookup(row, column) if column else None
            if column and value is ABSENT and not is_optional_input(column):
                raise BadRow(f"the template uses '{column}', but the columns are: {', '.join(row)}.")
            pieces += [(literal, False), (self._joined(value, column or ""), column in self._contexts)]
        return pieces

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


def _passages(pieces: list[tuple[str, bool]]) -> Passages:
    """Locate the contexts among a prompt's pieces. A prompt that has nothing else is one undivided text."""
    passages, rest, has_task = [], 0, False
    for text, is_context in reversed(pieces):
        if text and is_context:
            passages.append((rest + len(text), rest))
        elif text and not text.isspace():
            has_task = True
        rest += len(text)
    return tuple(reversed(passages)) if has_task else ()
