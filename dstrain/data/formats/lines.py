"""Plain text with an example on each line."""

from collections.abc import Iterator
from itertools import zip_longest

from dstrain.data.formats.file import DataFile
from dstrain.data.formats.record import BadRow, Record
from dstrain.errors import UserError


def read_lines(file: DataFile, column: str) -> Iterator[Record]:
    """Yield each line of a text file as a row with only that one column."""
    for number, line in enumerate(_lines(file), 1):
        yield _record(number, {column: (file, line)})


def read_aligned(prompts: DataFile, responses: DataFile) -> Iterator[Record]:
    """Pair two files line by line. Blank lines keep their place, so that the pairs cannot slip."""
    counts = [_count_lines(prompts), _count_lines(responses)]
    if counts[0] != counts[1]:
        raise UserError(
            f"{prompts.path} has {counts[0]:,} lines, but {responses.path} has {counts[1]:,}. "
            "Each line of one must answer the same line of the other."
        )
    pairs = zip_longest(_lines(prompts), _lines(responses), fillvalue="")
    for number, (prompt, response) in enumerate(pairs, 1):
        yield _record(number, {"prompt": (prompts, prompt), "response": (responses, response)})


def _lines(file: DataFile) -> Iterator[str]:
    """Split only at line feeds if the file has any, since crawled corpora have stray carriage returns."""
    return file.lines("\n" if "\n" in file.head("\n") else None)


def _count_lines(file: DataFile) -> int:
    return max((number for number, line in enumerate(_lines(file), 1) if line.strip()), default=0)


def _record(number: int, lines: dict[str, tuple[DataFile, str]]) -> Record:
    for file, line in lines.values():
        try:
            file.check(line)
        except BadRow as problem:
            return Record(f"{file.path}, line {number}", problem)
    row = {column: line.rstrip("\r\n") for column, (_, line) in lines.items()}
    first, _ = next(iter(lines.values()))
    return Record(f"{first.path}, line {number}", row)
