"""Write configuration.md from the settings' classes. Run it after changing a setting."""

import json
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from dstrain.config.data import Sampling, Source
from dstrain.config.schema import Config
from dstrain.config.yaml_text import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from dstrain.methods.registry import BUILT_IN, method_class

PAGE = Path(__file__).with_name("configuration.md")
INTRODUCTION = """\
# Configuration

Every key of a config. `python docs/write_configuration.py` writes this page from the schema, and a test
keeps the two equal. On the command line, `section.key=value` overrides a key, and the value is YAML.
An unknown key is refused.

A setting's type decides what an unquoted word is: `010` is ten as `train.steps`, and `010`, `no` or
`2026-01-05` is that very text as `output`. A file of settings may have {mebibytes} MiB and, with its aliases
written out, {values:,} keys and values on {levels} levels. That holds for site and DeepSpeed files too.
"""
WORDS = {str: "text", int: "integer", float: "number", bool: "boolean"}


def page() -> str:
    top = list(rows(Config))
    tables = {"Top level": [row for row in top if "." not in row[0]]}
    for row in top:
        if "." in row[0]:
            tables.setdefault(f"`{row[0].partition('.')[0]}`", []).append(row)
    own_to_a_source = [row for row in rows(Source) if row[0].partition(".")[0] not in Sampling.model_fields]
    tables["A source in `data.train` or `data.valid`, besides the reading keys of `data`"] = own_to_a_source
    for name in BUILT_IN:
        tables[f"`method`, for `{name}`"] = list(rows(method_class(name).Settings, "method."))
    introduction = INTRODUCTION.format(mebibytes=MAX_BYTES >> 20, values=MAX_VALUES, levels=MAX_DEPTH)
    return introduction + "".join(map(table, tables, tables.values()))


def table(title: str, lines: list[tuple[str, ...]]) -> str:
    body = "".join(f"| `{key}` | {' | '.join(cells)} |\n" for key, *cells in lines)
    return f"\n## {title}\n\n| Key | Takes | Default | Meaning |\n|---|---|---|---|\n{body}"


def rows(settings: type[BaseModel], prefix: str = "", defaults: Any = None) -> Iterator[tuple[str, ...]]:
    for name, field in settings.model_fields.items():
        default = getattr(defaults, name, field.default)
        section = next(filter(is_section, alternatives(field.annotation)), None)
        if not section or default is None:
            shown = "required" if field.is_required() else as_yaml(default)
            meaning = " ".join((field.description or "").split()).replace("|", "\\|")
            yield prefix + name, takes(field.annotation), shown, meaning
        if section:
            yield from rows(section, f"{prefix}{name}.", default)


def alternatives(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [each for part in get_args(annotation) for each in alternatives(part)]
    return [] if annotation is types.NoneType else [annotation]


def is_section(annotation: Any) -> bool:
    return not get_origin(annotation) and issubclass(annotation, BaseModel)


def takes(annotation: Any) -> str:
    def word(kind: Any) -> str:
        if get_origin(kind) is Literal:
            return ", ".join(map(as_yaml, get_args(kind)))
        if get_origin(kind):
            return "mapping" if get_origin(kind) is dict else "list"
        return WORDS.get(kind, "section")

    return ", ".join(map(word, alternatives(annotation)))


def as_yaml(value: Any) -> str:
    return "`" + json.dumps(to_jsonable_python(value)).replace('"', "") + "`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
