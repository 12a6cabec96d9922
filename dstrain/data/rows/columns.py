"""Decide from a row's keys which column holds which part of an example."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from string import Formatter

from dstrain.config.data import TEXT, Reading, setting
from dstrain.data.formats.record import BadRow
from dstrain.data.rows.cells import normal
from dstrain.data.rows.message import MEDIA, REASONING, TOOLS

_PAIRS = (
    ("prompt", "response"),
    ("prompt", "completion"),
    ("instruction", "output"),  # Alpaca
    ("instruction", "response"),  # Dolly
    ("question", "answer"),
    ("inputs", "targets"),  # Flan, xP3
    ("inputs_pretokenized", "targets_pretokenized"),  # P3
)
# Failing those, any one prompt goes with any one response. Vague names count only where no other is found.
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "inputs", "inputs_pretokenized")
_VAGUE_PROMPTS = ("input", "source", "src", "source_text", "input_text")
_RESPONSES = (
    *("response", "completion", "output", "outputs", "answer", "answers", "solution"),
    *("target", "targets", "targets_pretokenized", "tgt", "target_text", "output_text"),
)
_CONVERSATIONS = ("messages", "conversations", "conversation")
_INPUTS = ("input", "context", "passage")
_OPTIONAL = {
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "task": ("task", "task_name", "_task_name"),
    "choices": ("choices", "answer_choices"),
    "references": ("references",),
}
_CHOSEN = ("chosen", "chosen_response", "response_chosen")
_ABOUT_THE_CHAT = {
    "tools": TOOLS,
    "label": ("label", "kto_tag"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "reasoning": (),
}
_KNOWN = {*_PROMPTS, *_VAGUE_PROMPTS, *_RESPONSES, *_CHOSEN, *_CONVERSATIONS, *_INPUTS, "translation"}

# Beside `text`, a column with one of these words in its name makes the row a labelled one.
_TARGET_WORDS = {
    *("label", "labels", "class", "classes", "category", "categories", "topic", "intent", "tag", "tags"),
    *("sentiment", "polarity", "emotion", "stance", "spam", "toxic", "toxicity", "rating", "stars", "gold"),
    *("summary", "summaries", "abstract", "highlights", "headline", "tldr", "translation", "paraphrase"),
    *("entities", "keywords", "correction", "reply", "reference", "chosen", "rejected", *_RESPONSES),
}
_NOT_BESIDE_TEXT = {*_KNOWN, *chain(*_OPTIONAL.values()), "score", "y"} - {"source", *_OPTIONAL["task"]}
_METADATA = {"id", "url", "title", "source", "meta", "metadata", "date", "timestamp", "language", "lang"}


class Unrecognised(BadRow):
    """A row's column names include none that is recognised as the prompt, or as the response."""


class Ambiguous(BadRow):
    """A row's columns can be read in several ways. Only a setting can decide, so the row is never skipped."""


@dataclass(frozen=True)
class Fields:
    """The names of the columns that hold each part of an example, as the row spells them."""

    prompt: str | None
    response: str | None
    messages: str | None
    inputs: tuple[str, ...]
    """The columns whose text is appended to the prompt."""
    definition: str | None
    optional: dict[str, str]
    """The columns of the other parts that the row has, such as `system`, `choices` and `tools`."""
    description: str
    """The mapping in a few words, for the user to check: `instruction + input -> output`."""
    text: str | None = None
    """The column of plain text. A row that has one has no prompt, response or messages."""
    warning: str = ""
    """A doubt about the mapping, for the user."""
    media: tuple[str, ...] = ()
    """The columns that may hold a picture or a sound."""
    is_kto: bool = False
    """Whether the row's label, if it has one, is known to be a verdict on the response."""


def template_columns(template: str | None) -> list[str]:
    """Return the column names between a prompt template's braces.

    Example:
        >>> template_columns("Translate to {language}: {text}")
        ['language', 'text']
    """
    return [name for _, name, _, _ in Formatter().parse(template or "") if name]


def is_optional_input(column: str) -> bool:
    """Return whether a column is a usual name for the text after the instruction, which a row may lack."""
    return normal(column) in _INPUTS


def known_columns(reading: Reading) -> set[str]:
    """Return the normalised column names, usual and user-given, by which a table's header is recognised."""
    given = [*reading.columns.model_dump(exclude_none=True).values(), *template_columns(reading.template)]
    given += (reading.languages or "").split("-")
    return _KNOWN | {normal(name) for path in given for name in (path, path.partition(".")[0]) if name}


def recognise(keys: Sequence[str], reading: Reading, given: dict[str, str], need_response: bool) -> Fields:
    """Decide which column holds which part of an example. Raises `Unrecognised` or `Ambiguous`.

    Args:
        keys: The row's column names.
        reading: The user's settings, of which the template matters here.
        given: The columns that are already decided, by part. The value "none" rules a part out.
        need_response: Whether a row without a response column is an error. Plain text is read only then.

    Example:
        >>> recognise(["id", "instruction", "input", "output"], Reading(), {}, True).description
        'instruction + input -> output (not used: id)'
        >>> recognise(["id", "text"], Reading(), {}, True).description
        'text, as plain text (not used: id)'
    """
    named = [part for part in ("prompt", "response", "messages") if given.get(part, "none") != "none"]
    named += ["template"] * bool(reading.template)
    if need_response and given.get("text", "none") != "none":
        if named:
            raise Ambiguous(
                f"columns.text makes the row plain text, which has no {named[0]}. Keep one of the two "
                "settings, or give each source its own."
            )
        return _text_fields(keys, given["text"], given)
    try:
        return _prompted_fields(keys, reading, given, need_response)
    except Unrecognised as problem:
        if not need_response or named or "text" in given:
            raise
        return _text_fields(keys, _unlabelled_text(keys, problem), given)


def _unlabelled_text(keys: Sequence[str], problem: Unrecognised) -> str:
    """Return the `text` column of a row that fits no other layout, unless the row looks labelled."""
    names = _Names(keys, taken=[])
    if not (text := names.only("text", names.all([TEXT]))):
        advice = " For plain text, set columns.text=NAME or, for a .txt file of prose, columns.text=text."
        raise Unrecognised(f"{problem}{advice * _KNOWN.isdisjoint(names.free)}") from None
    for key in keys:
        if normal(key) in _NOT_BESIDE_TEXT or _TARGET_WORDS.intersection(_words(key)):
            raise Unrecognised(
                f"{problem} The row is not taken as plain text, since that would leave out "
                f"'{_listing([key])}'. To train on '{text}' alone, set columns.text={text}."
            ) from None
    return text


def _words(name: str) -> list[str]:
    """Split a name such as `goldLabel_2` into its lower-case words."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def _text_fields(keys: Sequence[str], text: str, given: dict[str, str]) -> Fields:
    names = _Names(keys, taken=[text])
    task = given.get("task") or names.first(_OPTIONAL["task"])
    names.take(task)
    description, warning = f"{text}, as plain text{names.unused()}", ""
    if "text" not in given and (doubtful := names.all([n for n in names.free if n not in _METADATA])):
        warning = (
            f"'{text}' is read as plain text, without {_listing(doubtful)}. If one of those is the response, "
            f"set columns.prompt={text} and columns.response. If not, columns.text={text} ends this warning."
        )
    optional = {"task": task} if task and task != "none" else {}
    return Fields(None, None, None, (), None, optional, description, text, warning)


def _prompted_fields(
    keys: Sequence[str], reading: Reading, given: dict[str, str], need_response: bool
) -> Fields:
    names = _Names(keys, taken=[*given.values(), *template_columns(reading.template)])
    if "inputs_pretokenized" in names.free:  # P3's other columns hold token ids
        names.take("inputs", "targets")
    prompt, response, messages = _main_columns(names, given, bool(reading.template))
    names.take(prompt, response, messages)
    optional = {part: given.get(part) or names.first(usual) for part, usual in _OPTIONAL.items()}
    about = {part: given.get(part) or names.first(usual) for part, usual in _ABOUT_THE_CHAT.items()}
    media = [given["media"]] if "media" in given else names.all(MEDIA)
    if not (prompt or messages or reading.template):
        raise Unrecognised(
            f"no column is recognised as the prompt. {names.advice('prompt')} "
            "A table without a header needs header=false."
        )
    if need_response and not (response or messages or optional["references"]):
        raise Unrecognised(f"no column is recognised as the response. {names.advice('response')}")
    inputs = [given["input"]] if "input" in given else [] if messages else names.all(_INPUTS)
    inputs = [column for column in inputs if column != "none"]
    definition = names.first(["definition"]) if normal(prompt or "") in ("input", "inputs") else None
    names.take(*inputs, definition, *optional.values(), about["tools"], about["chat_template_kwargs"])
    asked = " + ".join(filter(None, [definition, "the template" if reading.template else prompt, *inputs]))
    answered = response or optional["references"]
    description = messages if messages and not response else f"{messages or asked} -> {answered}"
    present = {part: column for part, column in (optional | about).items() if column and column != "none"}
    description += f", with {present['tools']}" if "tools" in present else ""
    # Outside KTO's layouts a label is more often a class than a verdict, so it counts as not used.
    label = present.get("label", "")
    is_kto = (
        "label" in given or normal(label) != "label" or messages or normal(response or "") == "completion"
    )
    if label and is_kto:
        names.take(label)
        description += f", unless {label} is false"
    warning = ""
    if "reasoning" not in given and need_response and (thought := names.first(REASONING)):
        warning = f"'{thought}' is not used. Set columns.reasoning to {thought} to train it, or else to none."
    elif response and "references" not in given and (more := _numbered_like(response, names)):
        warning = (
            f"only '{response}' counts as an answer, not {_listing(more)}. List several right answers in one "
            "column, `references`. If these are none, columns.references=none ends this warning."
        )
    return Fields(
        prompt,
        response,
        messages,
        tuple(inputs),
        definition,
        present,
        description + names.unused(),
        warning=warning,
        media=tuple(column for column in media if column != "none"),
        is_kto=bool(is_kto),
    )


def _numbered_like(response: str, names: "_Names") -> list[str]:
    """Return the free columns such as `Answer 2`, in which a spreadsheet keeps a response's alternatives."""
    pattern = re.compile(rf"{re.escape(normal(response).rstrip('_0123456789'))}_?\d+")
    return names.all(list(filter(pattern.fullmatch, names.free)))


class _Names:
    """A row's column names, and which of them are not yet assigned to a part of the example."""

    def __init__(self, keys: Sequence[str], taken: Sequence[str]) -> None:
        self.keys = keys
        self.free: dict[str, list[str]] = {}
        for key in keys:
            self.free.setdefault(normal(key), []).append(key)
        self.take(*taken)

    def take(self, *columns: str | None) -> None:
        for column in filter(None, columns):
            self.free.pop(normal(column), None)
            self.free.pop(normal(column.partition(".")[0]), None)

    def all(self, names: Sequence[str]) -> list[str]:
        return [key for name in names for key in self.free.get(name, ())]

    def first(self, names: Sequence[str]) -> str | None:
        return next(iter(self.all(names)), None)

    def unused(self) -> str:
        """Return a description's remark on the columns that are still free, if there are any."""
        return f" (not used: {_listing(self.all(list(self.free)))})" if self.free else ""

    def only(self, part: str, candidates: Sequence[str]) -> str | None:
        if len(candidates := list(dict.fromkeys(candidates))) > 1:
            raise self.ambiguous(part, candidates)
        return next(iter(candidates), None)

    def ambiguous(self, part: str, candidates: Sequence[str]) -> Ambiguous:
        either = " or ".join(f"'{name}'" for name in candidates)
        return Ambiguous(f"the layout is ambiguous: {either} could be the {part}. {self.advice(part)}")

    def advice(self, part: str) -> str:
        advice = f"The columns are: {_listing(self.keys)}. Set {setting(f'columns.{part}', 'NAME')}"
        return advice + (", or build the prompt from several with a template." if part == "prompt" else ".")


def _main_columns(
    names: _Names, given: dict[str, str], has_template: bool
) -> tuple[str | None, str | None, str | None]:
    """Return the columns of (prompt, response, messages). A conversation has no prompt."""
    prompt, response, messages = given.get("prompt"), given.get("response"), given.get("messages")
    pairs = [pair for pair in _PAIRS if all(name in names.free for name in pair)]
    if not (prompt or response or messages or has_template):
        messages = names.only("messages", names.all(_CONVERSATIONS))
        if messages and pairs:
            raise Ambiguous(
                f"the layout is ambiguous: the row has both '{messages}' and a prompt with a response. "
                f"{names.advice('messages')} For the pair, set it to none."
            )
    if messages and messages != "none":
        return None, names.first(_CHOSEN), messages
    if not (prompt or has_template):
        prompts = names.all([pair[0] for pair in pairs] + ["instruction"] * bool(pairs))
        if not prompts and not names.all(_RESPONSES):
            prompts = names.all(["prompt", "instruction"])
        prompts = prompts or names.all(_PROMPTS) or names.all(["input"]) or names.all(_VAGUE_PROMPTS)
        prompt = names.only("prompt", prompts)
        if not prompt and (chosen := response or names.first(_CHOSEN)) and normal(chosen) in _CHOSEN:
            return None, None, chosen  # a preference pair of whole conversations
    if not response:
        partners = [answer for asked, answer in _PAIRS if asked == normal(prompt or "")]
        response = names.only("response", names.all(partners) or names.all(_RESPONSES) or names.all(_CHOSEN))
    return prompt, None if response == "none" else response, None


def _listing(keys: Sequence[str]) -> str:
    shown = [ascii(key[:40])[1:-1] if not key.isprintable() else key[:40] for key in keys[:30]]
    return ", ".join(shown) + (f" and {len(keys) - 30:,} more" if len(keys) > 30 else "")
