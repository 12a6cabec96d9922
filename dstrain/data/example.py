"""One row of a user's data as text, independent of the file format and columns that it came from."""

import string
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Message(NamedTuple):
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant"]
    content: str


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
        ask = f"Now complete the following example -\nInput: {_sentence(instance)}\nOutput:"
        return "".join([head, *exemplars, ask])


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

    @property
    def full_prompt(self) -> str:
        """The history and the prompt joined by newlines, for models without a chat template."""
        return "\n".join([*(message.content for message in self.history), self.prompt])

    def as_exemplar(self) -> Exemplar:
        """Return the row's input and response as an `Exemplar`, for a few-shot prompt."""
        return Exemplar(self.instance or self.prompt, self.response or "")


def _sentence(text: str) -> str:
    """Strip the text, and add a full stop unless it ends in punctuation."""
    text = text.strip()
    is_closed = not text or text[-1] in string.punctuation or unicodedata.category(text[-1])[0] == "P"
    return text if is_closed else text + "."
