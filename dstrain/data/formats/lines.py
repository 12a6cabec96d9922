"""Plain text with an example on each line."""

from collections.abc import Iterator
from functools import partial
from itertools import zip_longest

from dstrain.data.formats.file import DataFile
from dstrain.data.formats.record import BLOCK_SIZE, BadRow, Block, Record
from dstrain.errors import UserError


def read_lines(file: DataFile, column: str) -> Iterator[Block]:
    """Yield each line of a text file as a row with only that one column."""

    def records(first: int, chunk: str) -> Iterator[Record]:
        for number, line in enumerate(_split(chunk), first):
            yield _record(number, {column: (file, line)})

    for number, chunk in _chunks(file):
        yield Block(len(chunk), partial(records, number, chunk))


def read_aligned(prompts: DataFile, responses: DataFile) -> Iterator[Block]:
    """Pair two files line by line. Blank lines keep their place, so that the pairs cannot slip."""
    counts = [_count_lines(prompts), _count_lines(responses)]
    if counts[0] != counts[1]:
        raise UserError(
            f"{prompts.path} has {counts[0]:,} lines, but {responses.path} has {counts[1]:,}. "
            "Each line of one must answer the same line of the other."
        )

    def records(first: int, asked: list[str], answered: list[str]) -> Iterator[Record]:
        for number, (prompt, response) in enumerate(zip_longest(asked, answered, fillvalue=""), first):
            yield _record(number, {"prompt": (prompts, prompt), "response": (responses, response)})

    queues, number = [_LineQueue(prompts), _LineQueue(responses)], 1
    while count := min(filter(None, [queue.fill() for queue in queues]), default=0):
        sizes, lines = zip(*(queue.take(count) for queue in queues), strict=True)
        yield Block(sum(sizes), partial(records, number, *lines))
        number += count


class _LineQueue:
    """The next lines of a file: about half a block of them."""

    def __init__(self, file: DataFile) -> None:
        self._chunks = _chunks(file, BLOCK_SIZE // 4)
        self._lines: list[str] = []
        self._size = 0

    def fill(self) -> int:
        """Read ahead, and return the number of lines that can be taken."""
        while self._size < BLOCK_SIZE // 2 and (chunk := next(self._chunks, (0, ""))[1]):
            self._lines += _split(chunk)
            self._size += len(chunk) + (not chunk.endswith("\n"))
        return len(self._lines)

    def take(self, count: int) -> tuple[int, list[str]]:
        """Remove up to `count` lines, and return their size and them."""
        taken, self._lines = self._lines[:count], self._lines[count:]
        before, self._size = self._size, sum(map(len, self._lines)) + len(self._lines)
        return before - self._size, taken


def _chunks(file: DataFile, size: int = BLOCK_SIZE) -> Iterator[tuple[int, str]]:
    """Split only at line feeds if the file has any, since crawled corpora have stray carriage returns."""
    return file.chunks("\n" if "\n" in file.head("\n") else None, size)


def _split(chunk: str) -> list[str]:
    lines = chunk.split("\n")
    return lines if lines[-1] else lines[:-1]


def _count_lines(file: DataFile) -> int:
    """Return the number of the last line that is not blank."""
    first, last_text = 0, ""
    for number, chunk in _chunks(file):
        if chunk and not chunk.isspace():
            first, last_text = number, chunk
    return first + last_text.rstrip().count("\n")


def _record(number: int, lines: dict[str, tuple[DataFile, str]]) -> Record:
    for file, line in lines.values():
        try:
            file.check(line)
        except BadRow as problem:
            return Record(f"{file.path}, line {number}", problem)
    row = {column: line.rstrip("\r\n") for column, (_, line) in lines.items()}
    first, _ = next(iter(lines.values()))
    return Record(f"{first.path}, line {number}", row)
