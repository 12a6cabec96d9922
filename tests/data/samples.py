"""Small files and a layout without a tokenizer, for the tests of the data layer."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from dstrain.config.data import DataConfig
from dstrain.data.corpus import load_corpora
from dstrain.data.reading import read_examples
from dstrain.data.tokens import Role, Tokens
from dstrain.errors import UserError


def write(name, content, encoding="utf-8"):
    """Write bytes, a text, or rows as JSON Lines, and return the name."""
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return name


def numbered(count, prefix="q", **extra):
    return [{"prompt": f"{prefix}{n}", "response": f"a{n}", **extra} for n in range(count)]


def read(source, need_response=True, **options):
    return list(read_examples(source, need_response=need_response, options=options))


def pairs(source, **options):
    return [(example.prompt, example.response) for example in read(source, **options)]


def refusal(source, **options):
    with pytest.raises(UserError) as error:
        read(source, **options)
    return str(error.value)


@dataclass(frozen=True)
class Letters:
    """A token for each character: ^prompt|response$, once for each exchange."""

    fingerprint: str = "letters"

    def __call__(self, examples):
        return [Tokens.join(*self._spans(example)) for example in examples]

    def _spans(self, example):
        yield [ord("^")], Role.FRAME
        for role, text in [*example.history, ("user", example.prompt), ("assistant", example.response)]:
            answers = role == "assistant"
            yield list(map(ord, text)), Role.RESPONSE if answers else Role.PROMPT
            yield ([ord("$")], Role.END) if answers else ([ord("|")], Role.FRAME)


def corpora(train, max_length=512, layout=None, **data):
    return load_corpora(DataConfig.parse({"train": train, **data}), layout or Letters(), max_length)


def zero(path, start, count):
    """Overwrite some of a file's bytes, as a failing disk might."""
    with Path(path).open("r+b") as file:
        file.seek(start)
        file.write(bytes(count))


def spelt(corpus):
    return ["".join(map(chr, corpus[index].ids)) for index in range(len(corpus))]
