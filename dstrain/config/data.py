"""The `data` section of a config: the sources, and how they are read, sampled and limited in length."""

import glob
import io
import re
from pathlib import Path
from string import Formatter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_serializer,
    field_validator,
    model_validator,
)

from dstrain.config.base import Settings
from dstrain.errors import UserError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
DATA_SUFFIXES = (
    *(".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".txt", ".parquet", ".arrow"),
    *WORKBOOK_SUFFIXES,
)
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
SOURCE_KEYS = ("data.train", "data.valid")
TEXT = "text"
"""The usual name of the column of plain text."""


class Columns(Settings):
    """The column that holds each part of an example: a name, or a path such as `answers.text.0`.

    A part that is left out is recognised from the names of the columns; `none` says that there is none.
    """

    prompt: str | None = None
    """The column of the instruction. By default, this and the other columns are recognised by name."""
    input: str | None = None
    """The column of a text that follows the instruction."""
    response: str | None = None
    """The column of the answer."""
    system: str | None = None
    """The column of the system message."""
    history: str | None = None
    """The column of the earlier turns."""
    messages: str | None = None
    """The column of a whole conversation."""
    text: str | None = None
    """The column of plain text, which has no prompt. Naming it leaves out all other columns but the task."""
    task: str | None = None
    """The column of the task's name."""
    choices: str | None = None
    """The column of the answers to choose among."""
    references: str | None = None
    """The column that lists all the right answers."""
    tools: str | None = None
    """The column of the tools that the assistant may call."""
    reasoning: str | None = None
    """The column of the response's reasoning. It is read only if it is named here."""
    label: str | None = None
    """The column that says whether the response is wanted, as in KTO. A row with false is left out."""
    media: str | None = None
    """The column of pictures or sound, which make a row a bad one. `none` trains on its text regardless."""
    chat_template_kwargs: str | None = None
    """The column of the row's variables for the chat template."""


class Reading(Settings):
    """The settings for reading rows. They go under `data` for every source, or in a source for it alone."""

    columns: Columns = Columns()
    template: str | None = None
    """Builds the prompt from the row's fields: `Translate to English: {de}`."""
    languages: str | None = None
    """The direction of translation pairs, such as `de-en`."""
    encoding: str | None = None
    """The encoding of text files that are not UTF-8, UTF-16 or UTF-32."""
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    """What separates a table's cells. By default it is found from the header."""
    header: bool | None = None
    """False for a table without a header. Its columns are then called 1, 2 and so on."""
    quoted: bool | None = None
    """Whether quotes around a table's cell are syntax or text. By default it is found from the file."""
    sheet: str | None = None
    """The name of a workbook's sheet."""
    answer_lists: bool | None = None
    """Whether a response that spells a list, as in a table's cell, gives several answers or is text."""
    skip_bad_rows: bool | None = None
    """Skip and count malformed rows. By default the first one is an error."""
    reasoning: Literal["template", "inline", "drop"] | None = None
    """What becomes of a reasoning field: by default the `template` writes it. `inline` uses think tags."""
    first_per_task: PositiveInt | None = None
    """Read only this many rows from the start of each task. Rows without a task count as one task."""
    label_choices: int | None = Field(None, ge=2)
    """Give rows without `choices` their task's distinct responses, if it has from 2 to this many."""

    @field_validator("delimiter", mode="before")
    @classmethod
    def _spell_tab(cls, delimiter: Any) -> Any:
        return "\t" if delimiter in ("tab", "\\t") else delimiter

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
        except LookupError:
            raise ValueError(f"'{encoding}' is not a text encoding. Try cp1252, latin-1 or gbk.") from None
        return encoding

    @field_validator("template")
    @classmethod
    def _names_fields(cls, template: str | None) -> str | None:
        advice = "Write a column as {name}, and a brace of the text twice."
        try:
            fields = [field for field in Formatter().parse(template or "{any}") if field[1] is not None]
        except ValueError:
            raise ValueError(f"a brace has no partner. {advice}") from None
        if not fields or any(not name or form or conversion for _, name, form, conversion in fields):
            raise ValueError(f"it must name columns, and nothing else, between braces. {advice}")
        return template


class Sampling(Reading):
    """The reading settings plus the per-task cap: all that a source can inherit from `data`."""

    max_per_task: PositiveInt | None = None
    """Train on a random sample of at most this many examples of each task."""


class Source(Sampling):
    """One entry of `data.train` or `data.valid`: where the rows are, and how to read and sample them."""

    path: str = Field(min_length=1)
    """A file, a glob, a folder or a Hub name."""
    responses: str | None = None
    """A text file of responses, one for each line of `path`."""
    split: str | None = None
    """The split of a folder or a Hub data set."""
    subset: str | None = None
    """The configuration of a Hub data set, or the subfolder of a folder."""
    revision: str | None = None
    """The branch, tag or commit of a Hub data set."""
    task: str | None = None
    """The task of the rows that do not name one."""
    weight: PositiveFloat | None = None
    """This source's share of the examples drawn, relative to the others' weights."""
    max_examples: PositiveInt | None = None
    """Train on a random sample of at most this many examples."""

    @property
    def on_hub(self) -> bool:
        """Whether `path` names a Hub data set: it has the form `owner/name`, and is no local path."""
        path = Path(self.path)
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.path) or self.responses:
            return False
        is_file_name = path.suffix.lower() in (*DATA_SUFFIXES, *COMPRESSED_SUFFIXES, ".zip")
        return not (path.exists() or is_file_name or (path.parent.is_dir() and not self.revision))

    def anchored(self) -> Self:
        """Return a copy with absolute paths. A Hub name stays as it is."""
        if self.on_hub:
            return self
        responses = self.responses and _absolute(self.responses)
        return self.model_copy(update={"path": _absolute(self.path), "responses": responses})


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    is_pattern = glob.escape(name) != name and not path.exists()
    return str(Path(glob.escape(str(Path.cwd())) if is_pattern else Path.cwd(), path))


def _as_sources(value: Any) -> Any:
    entries = value if isinstance(value, list | tuple) else [] if value is None else [value]
    entries = [str(entry) if isinstance(entry, Path) else entry for entry in entries]
    return [{"path": entry} if isinstance(entry, str | int | float) else entry for entry in entries]


Sources = Annotated[tuple[Source, ...], BeforeValidator(_as_sources)]


class DataConfig(Sampling):
    """The `data` section. Its reading and sampling settings are the defaults of every source."""

    train: Sources
    """The training data: a file, a glob, a folder, a Hub name, a source with settings, or a list of these."""
    valid: Sources = ()
    """Held-out data, for the validation loss and sample generations."""
    valid_fraction: float = Field(0.0, ge=0, lt=1)
    """Hold out this share of the training data, in place of `valid`."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The seed that chooses the held-out examples, and those that a cap keeps."""
    max_length: PositiveInt | None = None
    """Most tokens in an example. By default 512, or the model's limit if that is lower."""
    max_response_length: PositiveInt | None = None
    """Most tokens in a response."""
    overlong: Literal["truncate", "drop", "fail"] = "truncate"
    """What happens to an example that exceeds `max_length` or `max_response_length`."""
    truncation: Literal["keep_task", "prompt_start"] | None = None
    """What `max_length` cuts from a prompt. By default `keep_task`, or a resumed run's own rule."""
    order: Literal["auto", "shuffled", "computed"] | None = None
    """How examples are ordered and capped. By default `auto`, or a resumed run's own."""
    cache_dir: str | None = None
    """The token cache's folder. By default $DSTRAIN_CACHE, or else dstrain/ in the user's cache folder."""
    workers: PositiveInt | None = None
    """Processes that tokenise. By default one per core, up to 8 or in a job 32, and none for small data."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not self.train:
            raise ValueError("train is empty. Name a file, a glob, a folder or a Hub data set.")
        if self.valid and self.valid_fraction:
            raise ValueError("valid and valid_fraction both name validation data. Keep one of them.")
        if any(source.weight for source in self.valid):
            raise ValueError("validation reads each example once, so take the weights out of valid.")
        return self

    @field_serializer("train", "valid", mode="wrap")
    def _as_written(self, sources: tuple[Source, ...], _: SerializerFunctionWrapHandler) -> Any:
        settings = [source.model_dump(exclude_defaults=True) for source in sources]
        entries = [entry if len(entry) > 1 else entry["path"] for entry in settings]
        return entries if len(entries) > 1 else next(iter(entries), None)

    @property
    def validates(self) -> bool:
        """Whether the run has validation data."""
        return bool(self.valid or self.valid_fraction)

    def sources(self, which: Literal["train", "valid"]) -> list[Source]:
        """Return the `train` or `valid` sources, with their unset settings taken from this section."""
        shared = self.model_dump(include=set(Sampling.model_fields), exclude_defaults=True)
        sources = []
        for source in getattr(self, which):
            own = source.model_dump(exclude_defaults=True)
            columns = shared.get("columns", {}) | own.get("columns", {})
            sources.append(Source.parse(shared | own | {"columns": columns}))
        return sources

    def anchored(self) -> Self:
        """Return a copy with absolute paths, which means the same from any working directory."""
        return self.model_copy(
            update={
                "train": tuple(source.anchored() for source in self.train),
                "valid": tuple(source.anchored() for source in self.valid),
                "cache_dir": self.cache_dir and str(Path(self.cache_dir).expanduser().absolute()),
            }
        )


def source_with(path: str, options: dict[str, Any]) -> Source:
    """Build a `Source` from a path and `--data-option` pairs, for a command that reads every row once.

    Settings that only training uses, such as `weight`, are refused.

    Example:
        >>> source_with("test.csv", {"columns.prompt": "de"}).columns.prompt
        'de'
    """
    settings: dict[str, Any] = {"path": path}
    for key, value in options.items():
        if key in ("weight", "max_examples", "max_per_task"):
            raise UserError(f"'{key}' applies to training only. To read fewer rows, use first_per_task.")
        if str(key).startswith("columns."):
            key, value = "columns", {**settings.get("columns", {}), key.removeprefix("columns."): value}
        settings[key] = value
    return Source.parse(settings)


def as_source(source: str | Path | Source) -> Source:
    """Turn a path or a Hub name into a `Source` with default settings. A `Source` is returned as it is."""
    return source if isinstance(source, Source) else source_with(str(source), {})


def setting(key: str, value: str) -> str:
    """Spell a reading setting for a message, both as a config override and as a `--data-option`.

    Example:
        >>> setting("header", "false")
        'data.header=false (with --input or --data: --data-option header=false)'
    """
    return f"data.{key}={value} (with --input or --data: --data-option {key}={value})"
