"""Work out what a model must write after its generation prompt, to give an assistant's turn.

Usually that is the rest of the rendered conversation. But many templates of reasoning models open or close
a thought in the generation prompt that the rendered turn lacks, or strip the thought from every turn.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from dstrain.data.checks import REASONING_ADVICE, UnfitRow
from dstrain.data.message import END_THINK, THINK, split_thought, with_thought
from dstrain.methods.templating.dialogue import AGAIN, ANSWER, THOUGHT, Dialogue, Turn, with_reasoning
from dstrain.methods.templating.renderer import OTHER_TEMPLATE, Renderer
from dstrain.methods.templating.script import common_start

_ABOUT_THOUGHT = re.compile("think|thought|reason", re.IGNORECASE)
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")
_HEADER_END = re.compile(r"[>\]:]")
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class Continuation:
    """Continues one generation prompt with an assistant's turn."""

    render: Renderer
    context: Dialogue
    prompt: str
    """The context as the template writes it, with the generation prompt."""

    def of(self, turn: Turn) -> str:
        """Return the text that follows the prompt, with all that the template writes after the turn.

        Raises `UnfitRow` if the template loses a part of the turn, or if its prompt does not lead to it.
        """
        reasoning, content = turn.get("reasoning", ""), turn["content"]
        inline, answer = ("", content) if reasoning else split_thought(content)
        written = self._exact(turn) or (None if reasoning or inline else self._thoughtless(turn))
        if written is not None and _holds(written, reasoning) and _holds(written, f"{inline} {answer}"):
            return _with_all_calls(written, turn)
        if inline:
            written = self._exact(with_reasoning(turn, inline) | {"content": answer})
            if written and _holds(written, f"{inline} {answer}"):
                return _with_all_calls(written, turn)
        return _with_all_calls(self._verbatim(turn, has_thought=bool(reasoning or inline)), turn)

    def _exact(self, turn: Turn) -> str | None:
        """Return what follows the prompt in the rendered conversation, if the prompt leads to the turn."""
        whole = self.render(self.context.then(turn))
        if whole.startswith(self.prompt):
            return whole[len(self.prompt) :]
        unmatched, rest = self._aligned(turn)
        return None if unmatched else rest

    def _thoughtless(self, turn: Turn) -> str:
        """Continue a prompt that holds more than the header of the rendered turn, which has no thought."""
        if (emptied := self._exact(with_reasoning(turn, THOUGHT))) and THOUGHT in emptied:
            return emptied.replace(THOUGHT, "")
        rest = self._after_header(turn)
        return f"\n{END_THINK}\n\n{rest}" if self._opens_thought else rest

    def _verbatim(self, turn: Turn, has_thought: bool) -> str:
        """Write a turn's text as it is, where the template would cut a part out of it."""
        reasoning, content = turn.get("reasoning", ""), turn["content"]
        blank = with_reasoning(turn, "") | {"content": ANSWER}
        exact = self._exact(blank)
        frame = exact or (self._after_header(blank) if has_thought else self._thoughtless(blank))
        if ANSWER not in frame and content.strip():
            raise UnfitRow(f"The chat template leaves out the text beside a tool call. {OTHER_TEMPLATE}")
        if has_thought:
            is_closed = END_THINK in frame or (
                not self._opens_thought and (not exact or END_THINK in self._tail)
            )
            if is_closed or ANSWER not in frame or (reasoning and not self._opens_thought):
                raise UnfitRow(self._no_place_for_thought(turn, is_closed))
            content = with_thought(reasoning, content) if reasoning else content
            if self._opens_thought and content.lstrip().startswith(THINK):
                content = content.lstrip().removeprefix(THINK)
                content = content.lstrip() if self.prompt[-1].isspace() else content
        return frame.replace(ANSWER, content)

    def _no_place_for_thought(self, turn: Turn, is_closed: bool) -> str:
        problem = "The chat template has no place for this turn's reasoning"
        if switch := next((name for name in _THINKING_SWITCHES if self._fits_with(name, turn)), None):
            return f"{problem} while thinking is off. Set method.chat_template_kwargs.{switch}=true."
        if "reasoning" not in turn:
            return f"{problem}. {OTHER_TEMPLATE}"
        return f"{problem}. {'Set data.reasoning=drop to leave it out.' if is_closed else REASONING_ADVICE}"

    def _fits_with(self, switch: str, turn: Turn) -> bool:
        """Return whether the turn could be written if the template's variable `switch` were true."""
        if switch not in self.render.template or any(map(self.context.variables.get, _THINKING_SWITCHES)):
            return False
        context = replace(self.context, variables=self.context.variables | {switch: True})
        try:
            return bool(Continuation(self.render, context, self.render(context, generation=True)).of(turn))
        except UnfitRow:
            return False

    def _after_header(self, turn: Turn) -> str:
        """Return the rendered turn without its header, where the prompt goes on with a thought."""
        unmatched, rest = self._aligned(turn)
        # Both may end their header alike, after text that only the prompt has.
        header = max(
            (end.end() for end in _HEADER_END.finditer(rest[:200]) if unmatched.endswith(rest[: end.end()])),
            default=0,
        )
        text = turn["content"].strip()
        is_longer = text and rest.startswith(text) and unmatched != self._tail.strip()
        if not (header or is_longer or _ABOUT_THOUGHT.search(unmatched)):
            begins = rest.partition(text)[0] if text else rest
            raise UnfitRow(
                f"The chat template's generation prompt ends with {unmatched[-60:]!r}, but it begins this "
                f"turn with {begins[:60]!r}, so that prompt does not lead to the turn. {OTHER_TEMPLATE}"
            )
        return rest[header:].removeprefix(THINK).removeprefix(END_THINK)

    def _aligned(self, turn: Turn) -> tuple[str, str]:
        """Return what is left of the prompt and of the rendered turn, after all that they begin alike with.

        They are compared from the last message on, since a template may move the system message or the
        tools. Whitespace does not count.
        """
        whole = self.render(self._anchored.then(turn)).rpartition(AGAIN)[2]
        shared = common_start("".join(self._tail.split()), "".join(whole.split()))
        count = len(_UNFINISHED_TAG.sub("", shared))
        unmatched, rest = (_after_visible(text, count) for text in (self._tail, whole))
        space = rest[: len(rest) - len(rest.lstrip())]
        return unmatched.strip(), rest.lstrip() if unmatched or not space else rest

    @cached_property
    def _anchored(self) -> Dialogue:
        return self.context.with_content(-1, AGAIN)

    @cached_property
    def _tail(self) -> str:
        """The prompt after its last message."""
        _, anchor, tail = self.render(self._anchored, generation=True).rpartition(AGAIN)
        if not anchor:
            raise UnfitRow(f"The chat template leaves out the message before this turn. {OTHER_TEMPLATE}")
        return tail

    @property
    def _opens_thought(self) -> bool:
        return self._tail.rstrip().endswith(THINK)


def _after_visible(text: str, count: int) -> str:
    """Return a text after its first `count` characters that are not whitespace."""
    found = re.match(rf"(?:\s*\S){{{count}}}", text)
    return text[found.end() :] if found else ""


def _holds(written: str, text: str) -> bool:
    """Return whether all of a text was written, although its quotes, spaces or case may have changed."""
    if text.strip() in written:
        return True
    written, place = written.lower(), 0
    for word in _WORD.findall(text.lower()):
        if (place := written.find(word, place)) < 0:
            return False
        place += len(word)
    return bool(place)


def _with_all_calls(written: str, turn: Turn) -> str:
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    for function in functions:
        name = function["name"]
        is_whole = all(_holds(written, part) for part in _texts(function["arguments"]) if part.isascii())
        if not is_whole or written.count(name) < sum(other["name"] == name for other in functions):
            raise UnfitRow(
                f"The chat template leaves out all or part of a call of '{name}'. {OTHER_TEMPLATE}"
            )
    return written


def _texts(arguments: dict[str, object]) -> list[str]:
    """Return the names of a call's arguments, and those of its values that are words."""
    values = [value for value in arguments.values() if isinstance(value, str) and _WORD.search(value)]
    return [*(name for name, value in arguments.items() if value is not None), *values]
