"""One row of a user's data as text, independent of the file format and columns that it came from."""

import string
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from dstrain.data.message import Message, ToolCall

CutPart = Literal["turns", "context", "prompt", "response", "conversation"]

_CLOSING = "\nOutput:"


class Cut(NamedTuple):
    """A place where truncation took something out of an example."""

    place: int
    """The number of the kept tokens that come before it."""
    part: CutPart
    """What was cut."""
    size: int
    """How much was cut: a number of turns for the part `turns`, and otherwise of tokens."""


class Exemplar(NamedTuple):
    """A solved instance of a task, to show in a few-shot prompt."""

    input: str
    output: str
    explanation: str = ""

    def shown(self, title: str, explained: bool = False) -> str:
        """Format the exemplar under `title` as Super-NaturalInstructions does, explained if asked."""
        text = f" {title} -\nInput: {_sentence(self.input)}\n Output: {_sentence(self.output)}\n"
        if explained and self.explanation.strip():
            text += f" Explanation: {_sentence(self.explanation)}\n"
        return text + "\n"


@dataclass(frozen=True)
class TaskCard:
    """A Super-NaturalInstructions task's definition, categories, and positive and negative exemplars."""

    definition: str
    categories: tuple[str, ...] = ()
    positives: tuple[Exemplar, ...] = ()
    negatives: tuple[Exemplar, ...] = ()

    def prompt(self, instance: str, exemplars: Sequence[str] = (), defined: bool = True) -> str:
        """Build the benchmark's prompt for an instance. By default it is zero-shot, with the definition."""
        head = f"Definition: {_sentence(self.definition)}\n\n" if defined else ""
        ask = f"Now complete the following example -\nInput: {_sentence(instance)}{_CLOSING}"
        return "".join([head, *exemplars, ask])

    def passages(self, instance: str) -> tuple[tuple[int, int], ...]:
        """Return the `Example.passages` of any `prompt` for this instance."""
        return ((len(_sentence(instance)) + len(_CLOSING), len(_CLOSING)),)


@dataclass(frozen=True)
class Example:
    """One row of data as text, before tokenisation.

    Example:
        >>> from dstrain.data.example import Example, Message
        >>> example = Example("Hund und Katze", history=(Message("system", "Translate."),))
        >>> print(example.full_prompt)
        Translate.
        Hund und Katze
    """

    prompt: str
    """The instruction, or a conversation's last user turn."""
    response: str | None = None
    """The target text. Only rows that are read for generation or retrieval may lack one."""
    history: tuple[Message, ...] = ()
    """The turns before `prompt`, a system message included."""
    task: str | None = None
    """The name of the row's task, which groups rows for experts and for per-task scores."""
    choices: tuple[str, ...] = ()
    """The candidate responses of a multiple-choice row."""
    references: tuple[str, ...] = ()
    """Every acceptable response, if there are several."""
    card: TaskCard | None = None
    """The task's definition and exemplars, where the data has them."""
    instance: str = ""
    """For a row with a `card`: the input alone, which follows the definition in `prompt`."""
    shorter_prompts: tuple[str, ...] = ()
    """Fallbacks for a `prompt` that is too long: the same prompt with fewer and fewer exemplars."""
    origin: str = field(default="", compare=False)
    """The row's location, for messages, such as `train.jsonl, line 7`."""
    row: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The row as the user wrote it."""
    is_text: bool = False
    """Whether the row is plain text, which `response` holds. It has no prompt, and gets no template."""
    reasoning: str = ""
    """What the assistant thinks before it writes `response`."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls that end the response."""
    weight: float = 1.0
    """The response's weight in the loss."""
    tool_turns: tuple[Message, ...] = ()
    """The turns between `prompt` and the response: the assistant's calls, and their results."""
    tools: tuple[str, ...] = ()
    """The definition of each tool that the assistant may call, as JSON text."""
    template_kwargs: str = ""
    """The row's variables for the chat template, such as `enable_thinking`, as the text of a JSON object."""
    names: tuple[str, str] = ("", "")
    """The `Message.name` of the prompt's turn and of the response's."""
    continues: bool = False
    """Whether the row's conversation goes on after this response."""
    passages: tuple[tuple[int, int], ...] = field(default=(), compare=False)
    """Where each context in `prompt` starts and ends, in characters back from the prompt's end."""
    shots: tuple[int, ...] = field(default=(), compare=False)
    """The number of turns in each few-shot example, with which `history` begins after its system text."""
    cuts: tuple[Cut, ...] = field(default=(), compare=False)
    """For an example of a `Corpus`: where its tokens were truncated."""
    on_cut: Callable[[str], None] | None = field(default=None, compare=False, repr=False)
    """At inference, a method calls this with `shots`, `prompt` or `response` if it cuts that part."""

    @classmethod
    def from_messages(cls, messages: Sequence[Message], **fields: Any) -> Self:
        """Build an example from a conversation. If that ends with the assistant's turn, it is the response.

        Args:
            messages: The turns, in order.
            **fields: Other fields of the example, such as `tools`.

        Returns:
            The example. Its prompt is the last user turn, or is empty if there is none.

        Example:
            >>> from dstrain.data.example import Example, Message
            >>> example = Example.from_messages([Message("user", "Hi"), Message("assistant", "Hello")])
            >>> example.prompt, example.response
            ('Hi', 'Hello')
        """
        turns, reply = list(messages), Message("assistant", "")
        if is_answered := bool(turns) and turns[-1].role == "assistant":
            reply = turns.pop()
        place = max((place for place, turn in enumerate(turns) if turn.role == "user"), default=len(turns))
        asking = turns[place] if place < len(turns) else Message("user", "")
        return cls(
            asking.content,
            reply.content if is_answered else None,
            tuple(turns[:place]),
            reasoning=reply.reasoning,
            tool_calls=reply.tool_calls,
            weight=reply.weight,
            tool_turns=tuple(turns[place + 1 :]),
            names=(asking.name, reply.name),
            **fields,
        )

    @property
    def context(self) -> list[Message]:
        """All the turns before the response."""
        return [*self.history, Message("user", self.prompt, name=self.names[0]), *self.tool_turns]

    @property
    def reply(self) -> Message:
        """The response as a turn, with its reasoning and its calls."""
        if self.weight == 1 and not (self.reasoning or self.tool_calls or self.names[1]):
            return Message("assistant", self.response or "")  # the usual case, and asked for often
        details = {"reasoning": self.reasoning, "tool_calls": self.tool_calls, "weight": self.weight}
        return Message("assistant", self.response or "", name=self.names[1], **details)

    @property
    def messages(self) -> list[Message]:
        """The whole conversation: `context`, and then `reply` if there is a response."""
        return self.context if self.response is None else [*self.context, self.reply]

    @property
    def uses_tools(self) -> bool:
        """Whether the row defines a tool, calls one or holds a result."""
        earlier = (turn.tool_calls or turn.role == "tool" for turn in (*self.history, *self.tool_turns))
        return bool(self.tools or self.tool_calls) or any(earlier)

    @property
    def full_prompt(self) -> str:
        """The turns before the response joined by newlines, for models without a chat template."""
        before, after = ([turn.content for turn in part] for part in (self.history, self.tool_turns))
        return "\n".join([*before, self.prompt, *after])

    @property
    def passage_spans(self) -> list[tuple[int, int]]:
        """The start and end of each of `passages`, as indices into `prompt`."""
        size = len(self.prompt)
        return [(size - start, size - end) for start, end in self.passages if start <= size]

    def as_exemplar(self) -> Exemplar:
        """Return the row's input and response as an `Exemplar`, for a few-shot prompt."""
        return Exemplar(self.instance or self.prompt, self.response or "")


def _sentence(text: str) -> str:
    """Strip the text, and add a full stop unless it ends in punctuation."""
    text = text.strip()
    is_closed = not text or text[-1] in string.punctuation or unicodedata.category(text[-1])[0] == "P"
    return text if is_closed else text + "."
