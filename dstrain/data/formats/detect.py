"""Tell a file's format from its content; the extension only settles a doubt."""

import re
from collections.abc import Callable, Iterator

from dstrain.config.data import TEXT, WORKBOOK_SUFFIXES, Reading
from dstrain.data.formats.file import DataFile, data_suffix
from dstrain.data.formats.header import Header
from dstrain.data.formats.json_rows import read_json
from dstrain.data.formats.lines import read_lines
from dstrain.data.formats.record import Block, as_blocks
from dstrain.data.formats.superni import is_task_file, read_task
from dstrain.data.formats.table import find_header, has_even_rows, read_table
from dstrain.data.formats.workbook import read_workbook
from dstrain.errors import UserError

_ARROW_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_JSON_START = re.compile(r'\s*(?:\{\s*["}]|\[\s*[{\]])')
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_OTHER_ARCHIVES = (".tar", ".tgz", ".7z", ".rar")


def read_file(
    file: DataFile,
    reading: Reading,
    is_known: Callable[[str], bool],
    prompts_suffice: bool,
    warn: Callable[[str], None],
) -> Iterator[Block]:
    """Detect a file's format and return an iterator over the blocks of its rows.

    Args:
        file: The file to read.
        reading: The user's settings, such as a table's delimiter.
        is_known: Says whether a column name is recognised. A table's header is found by such names.
        prompts_suffice: Whether rows need no response, so that plain text may be read as a prompt a line.
        warn: Takes a warning for the user, such as about a workbook's other sheets.
    """
    suffix = data_suffix(file.path)
    if file.magic.startswith(b"version https://git-lfs"):
        raise UserError(f"{file.path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if suffix in _OTHER_ARCHIVES:
        raise UserError(
            f"{file.path} is an archive of a kind that is not read. Unpack it, or make it a .zip."
        )
    if file.magic.startswith(_WORKBOOK_MAGIC):
        return as_blocks(read_workbook(file, reading, is_known, warn))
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
    if suffix in WORKBOOK_SUFFIXES and head.lstrip().startswith("<"):
        raise UserError(f"{file.path} is HTML or XML, not a workbook. Open it, and save it as .xlsx.")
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
