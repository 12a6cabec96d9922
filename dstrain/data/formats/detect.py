"""Tell a file's format from its content; the extension only settles a doubt."""

import re
from collections.abc import Callable, Iterator

from dstrain.config.data import Reading
from dstrain.data.formats.file import DataFile, data_suffix
from dstrain.data.formats.json_rows import read_json
from dstrain.data.formats.lines import read_prompts
from dstrain.data.formats.record import Record
from dstrain.data.formats.superni import is_task_file, read_task
from dstrain.data.formats.table import find_header, read_table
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
) -> Iterator[Record]:
    """Detect a file's format and return an iterator over its rows.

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
        return read_task(file)
    if _JSON_START.match(head) or suffix in (".json", ".jsonl", ".ndjson"):
        return read_json(file)
    if suffix in (".parquet", ".arrow"):
        raise UserError(f"{file.path} is not a {suffix[1:].title()} file. It may be empty or damaged.")
    if (header := find_header(file, reading, is_known)) is None:
        return iter(())
    known = sum(map(is_known, header.names))
    is_table = suffix in (".csv", ".tsv", ".tab") or (header.delimiter == "\t" and len(header.names) > 1)
    if prompts_suffice and not (is_table or known > 1 or (known and header.lines_above_rows == 1)):
        return read_prompts(file)
    return read_table(file, header, reading)
