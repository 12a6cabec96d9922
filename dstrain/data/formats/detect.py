"""Tell a file's format from its content; the extension only settles a doubt."""

import re
from collections.abc import Callable, Iterator

from dstrain.config.data import TEXT, Reading
from dstrain.data.formats.file import DataFile, data_suffix
from dstrain.data.formats.json_rows import read_json
from dstrain.data.formats.lines import read_lines
from dstrain.data.formats.record import Block, as_blocks
from dstrain.data.formats.superni import is_task_file, read_task
from dstrain.data.formats.table import Header, find_header, has_even_rows, read_table
from dstrain.errors import UserError

_ARROW_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_JSON_START = re.compile(r'\s*(?:\{\s*["}]|\[\s*[{\]])')
_UNREADABLE = {
    b"PK\x03\x04": "is a workbook or a zip archive. Save the sheet as CSV (UTF-8), or unpack the archive.",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV (UTF-8).",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it, or compress it with gzip.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`.",
}


def read_file(
    file: DataFile, reading: Reading, is_known: Callable[[str], bool], prompts_suffice: bool
) -> Iterator[Block]:
    """Detect a file's format and return an iterator over the blocks of its rows.

    Args:
        file: The file to read.
        reading: The user's settings, such as a table's delimiter.
        is_known: Says whether a column name is recognised. A table's header is found by such names.
        prompts_suffice: Whether rows need no response, so that plain text may be read as a prompt a line.
    """
    suffix = data_suffix(file.path)
    for magic, advice in _UNREADABLE.items():
        if file.magic.startswith(magic):
            raise UserError(f"{file.path} {advice}")
    if file.magic.startswith(_ARROW_MAGIC):
        from dstrain.data.formats.arrow import read_arrow  # pyarrow is slow to import

        return read_arrow(file)
    head = file.head()
    if is_task_file(file, head):
        return as_blocks(read_task(file))
    if _JSON_START.match(head) or suffix in (".json", ".jsonl", ".ndjson"):
        return read_json(file)
    if suffix in (".parquet", ".arrow"):
        raise UserError(f"{file.path} is not a {suffix[1:].title()} file. It may be empty or damaged.")
    if (header := find_header(file, reading, is_known)) is None:
        return iter(())
    known = sum(map(is_known, header.names))
    is_table = suffix in (".csv", ".tsv", ".tab") or (header.delimiter == "\t" and len(header.names) > 1)
    if prompts_suffice and not (is_table or known > 1 or (known and header.lines_above_rows == 1)):
        return read_lines(file, "prompt")
    if not prompts_suffice and suffix == ".txt" and _is_prose(file, header, reading, is_known):
        return read_lines(file, reading.columns.text or TEXT)
    return read_table(file, header, reading)


def _is_prose(file: DataFile, header: Header, reading: Reading, is_known: Callable[[str], bool]) -> bool:
    """Return whether a .txt file has a document on each line: nothing says or shows that it is a table."""
    text, parts = reading.columns.text, reading.columns.model_dump(exclude_none=True, exclude={"text"})
    table_settings = parts or reading.template or reading.languages or reading.delimiter
    if table_settings or reading.header is not None or text == "none":
        return False
    known = {name.casefold() for name in header.names if is_known(name)}
    if TEXT in known:  # further down, the word may just as well be part of a sentence
        return not (header.lines_above_rows == 1 or len(known) > 1 or has_even_rows(file, header))
    has_tabs = header.delimiter == "\t" and len(header.names) > 1
    return text == TEXT or not (known or has_tabs or has_even_rows(file, header))
