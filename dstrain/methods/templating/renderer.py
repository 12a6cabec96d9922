"""Run a chat template on a dialogue, in the form that this template takes its messages and tools in."""

import inspect
import itertools
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from dstrain.data.checks import UnfitRow
from dstrain.errors import first_line
from dstrain.methods.templating import dialogue as probe
from dstrain.methods.templating import preambles
from dstrain.methods.templating.dialogue import ANSWERING, ASKED, ASKED_WITH_TOOLS, Dialogue, Turn

OTHER_TEMPLATE = "Change the data, or set method.chat_template to another."


@dataclass(frozen=True)
class Dialect:
    """The form in which a template takes its input, where that is not the usual one."""

    preamble: str = ""
    empty_tools: bool = False
    """Whether `tools` must be a list even if there are none."""
    json_arguments: bool = False
    """Whether a call's arguments must be JSON text."""
    call_ids: bool = False
    """Whether each call needs an id, and each result its call's id and name."""


@dataclass(frozen=True)
class ToolFormat:
    """The preambles that write what a template has no form for. Each is empty if the template has one."""

    tools: str
    calls: str
    results: str
    dialect: Dialect
    """The dialect for a dialogue with tools. Its preamble begins with the three above."""

    def is_needed_for(self, dialogue: Dialogue) -> bool:
        """Return whether the template alone would lose a part of this dialogue."""
        parts = (
            self.tools and dialogue.tools,
            self.calls and dialogue.has_calls,
            self.results and dialogue.has_results,
        )
        return any(parts)


@dataclass(frozen=True)
class Renderer:
    """Calls `apply_chat_template`, on a fixed date. It finds the template's dialect by probing."""

    stock: Any
    template: str

    def __call__(self, dialogue: Dialogue, generation: bool = False) -> str:
        """Render a dialogue, with the generation prompt if asked. Raises `UnfitRow` if the template fails."""
        if taken := sorted(dialogue.variables.keys() & self.reserved):
            raise UnfitRow(f"chat_template_kwargs cannot set '{taken[0]}'. Remove it.")
        uses_tools = dialogue.tools or dialogue.has_calls or dialogue.has_results
        return self._render(self.tool_format.dialect if uses_tools else self._dialect, dialogue, generation)

    def attempt(self, dialogue: Dialogue, generation: bool = False) -> str:
        """Render a probe, or return "" if the template fails on it."""
        try:
            return self(dialogue, generation)
        except UnfitRow:
            return ""

    @cached_property
    def reserved(self) -> frozenset[str]:
        """The names that are transformers' own, and no template variables."""
        own = set(inspect.signature(self.stock.apply_chat_template).parameters) - {"documents"}
        return frozenset({*own, *self.stock.special_tokens_map, "messages", "conversations", "self"})

    @cached_property
    def tool_format(self) -> ToolFormat:
        """What the template lacks for tools, calls and results."""
        plain, called = self._dialect, ASKED_WITH_TOOLS.then(probe.calling(probe.CALL))
        returned = called.then(probe.RETURNING)
        forms = [
            replace(plain, json_arguments=text, call_ids=ids)
            for ids, text in itertools.product((False, True), repeat=2)
        ]
        forms = [form for form in forms if probe.CALL in self._try(form, called)]
        # A template that prints the arguments as they come would write an object in Python's syntax.
        dialect = min(
            forms,
            key=lambda form: (
                probe.RESULT not in self._try(form, returned),
                "{'place'" in self._try(form, called),
            ),
            default=plain,
        )
        calls = "" if forms else preambles.CALLS_AS_TEXT
        written = self._try(replace(dialect, preamble=calls + plain.preamble), returned)
        as_answer = called.then(probe.RETURNING | {"role": "assistant"})
        is_answer = written == self._try(replace(dialect, preamble=calls + plain.preamble), as_answer)
        results = preambles.RESULTS_AS_USER * (probe.RESULT not in written or is_answer)
        tools = ""
        if probe.TOOL not in self._try(plain, ASKED_WITH_TOOLS, generation=True):
            instructed = Dialogue([{"role": "system", "content": probe.SYSTEM}, *ASKED.turns])
            tools = preambles.tools_as_text(probe.SYSTEM in self._try(plain, instructed, generation=True))
        return ToolFormat(
            tools, calls, results, replace(dialect, preamble=calls + results + tools + plain.preamble)
        )

    @cached_property
    def _dialect(self) -> Dialect:
        answered = ASKED.then(ANSWERING)
        for dialect in (Dialect(), Dialect(preambles.CONTENT_AS_PARTS), Dialect(empty_tools=True)):
            written = self._try(dialect, answered)
            if probe.QUESTION in written and probe.ANSWER in written:
                return dialect
        self._render(Dialect(), answered, generation=False)  # raises the template's own error, if it has one
        raise UnfitRow(
            "The chat template does not write out the `content` of each of its `messages`. "
            "Set method.chat_template to another, such as tulu."
        )

    @cached_property
    def _dated_template(self) -> str:
        return preambles.fixed_date() + self.template if "strftime_now" in self.template else self.template

    def _try(self, dialect: Dialect, dialogue: Dialogue, generation: bool = False) -> str:
        try:
            return self._render(dialect, dialogue, generation)
        except UnfitRow:
            return ""

    def _render(self, dialect: Dialect, dialogue: Dialogue, generation: bool) -> str:
        turns = _with_call_ids(dialogue.turns) if dialect.call_ids else dialogue.turns
        try:
            return self.stock.apply_chat_template(
                list(map(_with_json_arguments, turns)) if dialect.json_arguments else turns,
                tools=dialogue.tools if dialogue.tools or dialect.empty_tools else None,
                chat_template=dialect.preamble + self._dated_template,
                add_generation_prompt=generation,
                tokenize=False,
                **dialogue.variables,
            )
        except Exception as error:  # a template is a program, which may fail in any way
            raise UnfitRow(
                f"The chat template failed: {first_line(error).rstrip('.')}. {OTHER_TEMPLATE}"
            ) from None


def _with_json_arguments(turn: Turn) -> Turn:
    def written(call: Turn) -> Turn:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return turn | {"tool_calls": list(map(written, turn["tool_calls"]))} if "tool_calls" in turn else turn


def _with_call_ids(turns: list[Turn]) -> list[Turn]:
    """Number the calls that have no id, and match results to calls in order. Mistral wants 9 characters."""
    numbers, waiting, linked = itertools.count(1), [], []
    for turn in turns:
        if "tool_calls" in turn:
            waiting = [{"id": f"call{next(numbers):05d}", **call} for call in turn["tool_calls"]]
            turn = turn | {"tool_calls": list(waiting)}
        elif turn["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == turn.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            turn = {"tool_call_id": call["id"], "name": call["function"]["name"], **turn}
        linked.append(turn)
    return linked
