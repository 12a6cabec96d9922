"""Render a conversation with a chat template, and find the role of each character of the result."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from dstrain.data.checks import UnfitRow
from dstrain.data.example import Example
from dstrain.data.message import END_THINK, Message, ToolCall
from dstrain.data.tally import ADDED_TOOL_FORMAT, SPELLED_OUT, UNUSED_KWARGS
from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Role
from dstrain.methods.templating import dialogue as probe
from dstrain.methods.templating.context import context_script
from dstrain.methods.templating.continuation import Continuation
from dstrain.methods.templating.dialogue import ANSWERING, ASKED, Dialogue, Turn
from dstrain.methods.templating.endings import Endings
from dstrain.methods.templating.escaping import Escaper
from dstrain.methods.templating.renderer import OTHER_TEMPLATE, Renderer
from dstrain.methods.templating.replies import ReplyReader
from dstrain.methods.templating.script import Script, stretches


@dataclass(frozen=True)
class Chat:
    """Renders conversations as `Script`s with a Jinja chat template, which needs no markup for the roles."""

    tokenizer: Tokenizer
    template: str

    @cached_property
    def stop_id(self) -> int:
        """The token that ends the assistant's turn."""
        return self.tokenizer.stock.convert_tokens_to_ids(self.endings.stop)

    @property
    def stop_ids(self) -> list[int]:
        """`stop_id`, and any other token that ends a turn: one with calls, or one that the user answers."""
        return [self.stop_id, *self.tokenizer.stock.convert_tokens_to_ids(self.endings.stops[1:])]

    def script(
        self,
        messages: Sequence[Message],
        tools: Sequence[str] = (),
        variables: str = "",
        continues: bool = False,
    ) -> Script:
        """Render a conversation's last turn, the assistant's, after the prompt that a model sees before it.

        Args:
            messages: The conversation.
            tools: As in `Example.tools`.
            variables: As in `Example.template_kwargs`.
            continues: As in `Example.continues`.

        Returns:
            What `prompt` gives for the turns before, and then all that a model writes until it stops.
        """
        escaper = self._escaper()
        dialogue = escaper.escape(Dialogue.of(messages, tools, variables))
        *earlier, turn = dialogue.turns
        context = Dialogue(earlier, dialogue.tools, dialogue.variables)
        prompt = context_script(self._render, context)
        written = Continuation(self._render, context, prompt.text).of(turn)
        if not written.startswith(header := self._header):
            raise UnfitRow(f"The chat template does not begin this turn with {header!r}. {OTHER_TEMPLATE}")
        prompt, spaces = _without_last_spaces(prompt + Script.of(header))
        reply, closer = self.endings.split(written[len(header) :], "tool_calls" in turn, continues)
        self._check_stops_last(reply, turn)
        response = Script.of(spaces + reply, Role.RESPONSE, len(earlier))
        if turn["content"].strip() and (start := response.text.rfind(turn["content"].strip())) >= 0:
            start, end = _with_whitespace(response.text, start, start + len(turn["content"].strip()))
            response.literal[start:end] = True
        return escaper.restore(
            self._with_closers(prompt) + response + Script.of(closer, Role.END, len(earlier))
        )

    def prompt(self, messages: Sequence[Message], tools: Sequence[str] = (), variables: str = "") -> Script:
        """Render a conversation that the assistant is to answer, up to where the answer will begin."""
        escaper = self._escaper()
        script = context_script(self._render, escaper.escape(Dialogue.of(messages, tools, variables)))
        return escaper.restore(_without_last_spaces(script + Script.of(self._header))[0])

    def notes(self, example: Example) -> dict[str, str]:
        """Return what a user should know about the way that a row is rendered, as `Layout.notes` does."""
        escaper, notes = self._escaper(), {}
        dialogue = escaper.escape(Dialogue.of(example.messages, example.tools, example.template_kwargs))
        if escaper.first_token:
            notes[SPELLED_OUT] = escaper.first_token
        if unused := [name for name, value in dialogue.variables.items() if value and not self.reads(name)]:
            notes[UNUSED_KWARGS] = unused[0]
        if example.uses_tools and self._render.tool_format.is_needed_for(dialogue):
            notes[ADDED_TOOL_FORMAT] = ""
        return notes

    def reads(self, variable: str) -> bool:
        """Return whether the template mentions a variable that a user may set."""
        is_mentioned = re.search(rf"\b{re.escape(variable)}\b", self.template)
        return bool(is_mentioned) and variable.isidentifier() and variable not in self._render.reserved

    def portable_template(self, with_tool_format: bool = False) -> str:
        """Return a template with which transformers gives the prompts that `prompt` gives.

        That is the template itself, unless it has no generation prompt, or one that ends in a space. With
        `with_tool_format`, it also writes the tools, calls and results that the template has no form for.
        """
        template = self.template
        if self._missing_header:
            ending = f"{{% if add_generation_prompt %}}{{{{ {self._missing_header!r} }}}}{{% endif %}}"
            template = template.removesuffix("\n") + ending
        elif self._render(ASKED, generation=True).endswith(" "):
            ending = "{% endset %}{{ whole_text.rstrip(' ') if add_generation_prompt else whole_text }}"
            template = "{% set whole_text %}\n" + template.removesuffix("\n") + "{{ '' }}" + ending
        return self._render.tool_format.dialect.preamble + template if with_tool_format else template

    @cached_property
    def reader(self) -> ReplyReader:
        """What takes the template's own text out of a generated reply."""
        plain, reasoned, calling = map(
            self._reply_to_probe,
            [
                Message("assistant", probe.ANSWER),
                Message("assistant", probe.ANSWER, reasoning=probe.THOUGHT),
                Message("assistant", "", tool_calls=(ToolCall(probe.CALL, '{"place": "here"}'),)),
            ],
        )
        tokens = self.tokenizer.control_pattern.findall(plain + reasoned + calling)
        return ReplyReader(plain, reasoned, frozenset(self.tokenizer.stock.convert_tokens_to_ids(tokens)))

    @property
    def corrections(self) -> list[str]:
        """What this template does that release 0.1 got wrong, a sentence each."""
        opening, _, closing = self.reader.plain.partition(probe.ANSWER)
        faults = {
            "the chat template's date was the day of tokenising, and is now fixed": "strftime_now"
            in self.template,
            f"{opening!r}, which the model must write before its answer, was not scored": opening.strip(" "),
            f"a turn was not scored through its stop token, {self.endings.stop}": closing.strip(),
            f"{self.endings.next_role!r}, which ends an earlier turn, was not scored": self.endings.next_role,
        }
        return [fault for fault, applies in faults.items() if applies]

    @cached_property
    def endings(self) -> Endings:
        """The template's ways to end a turn."""
        return Endings(self._render)

    @cached_property
    def _render(self) -> Renderer:
        return Renderer(self.tokenizer.stock, self.template)

    @property
    def _header(self) -> str:
        """The text that follows the generation prompt in every prompt."""
        return self._missing_header

    @cached_property
    def _missing_header(self) -> str:
        """For a template that has no generation prompt: what it writes before an answer."""
        asked = self._render(ASKED, generation=True)
        is_missing = asked == self._render.attempt(ASKED) and self._render(ASKED.then(ANSWERING)).startswith(
            asked
        )
        return self._before_answer if is_missing and END_THINK not in self._before_answer else ""

    @cached_property
    def _before_answer(self) -> str:
        written = Continuation(self._render, ASKED, self._render(ASKED, generation=True)).of(ANSWERING)
        return written.partition(probe.ANSWER)[0].rstrip(" ")

    def _escaper(self) -> Escaper:
        return Escaper(self.tokenizer.control_pattern, self.template)

    def _reply_to_probe(self, reply: Message) -> str:
        try:
            tools = list(map(json.dumps, probe.ASKED_WITH_TOOLS.tools)) if reply.tool_calls else []
            script = Chat.script(self, [Message("user", probe.QUESTION), reply], tools)
        except UnfitRow:
            return ""
        text = script.text[script.reply_start :]
        return next((text.removesuffix(stop) for stop in self.endings.stops if text.endswith(stop)), text)

    def _with_closers(self, prompt: Script) -> Script:
        """Give the closer of each earlier answer the role `END`."""
        closer = self.endings.closer or self.endings.next_role
        for _, end in stretches(prompt.roles == Role.RESPONSE):
            if closer and prompt.text.startswith(closer, end) and end + len(closer) < len(prompt.text):
                prompt.roles[end : end + len(closer)] = Role.END
        return prompt

    def _check_stops_last(self, reply: str, turn: Turn) -> None:
        """Refuse a turn in the middle of which the template writes a stop token."""
        for stop in self.endings.stops:
            if stop in reply and stop not in str(turn):
                raise UnfitRow(
                    f"The chat template writes the stop token {stop} within this turn. {OTHER_TEMPLATE}"
                )


def _without_last_spaces(prompt: Script) -> tuple[Script, str]:
    """Split off the spaces that end a header. They belong to the response, whose first token takes them."""
    end = len(prompt.text)
    while end and prompt.text[end - 1] == " " and prompt.roles[end - 1] == Role.FRAME:
        end -= 1
    return prompt[:end], prompt.text[end:]


def _with_whitespace(text: str, start: int, end: int) -> tuple[int, int]:
    return len(text[:start].rstrip()), len(text) - len(text[end:].lstrip())
