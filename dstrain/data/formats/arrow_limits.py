"""Measure Parquet and Arrow data before pyarrow unpacks it, which it does a page or a batch at a time."""

import io
import re
from typing import IO

import pyarrow.parquet as pq

from dstrain.data.formats.expansion import MAX_BYTES, check_expansion

MOST_BATCH_ROWS = 1024

_ORDINARY_ROW_BYTES = 10_000
_FRAME_STARTS = (b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")  # Zstandard and LZ4, the two that Arrow allows
_MESSAGE_START = b"\xff" * 4
_LEFT_AS_IT_IS = b"\xff" * 8  # in place of the length of a buffer that would not shrink
_ADVICE = "Take out its huge cells, or write it again without compression."


def batch_rows(name: str, group: pq.RowGroupMetaData) -> int:
    """Return how many rows of a Parquet row group may be decoded at once, or refuse the group."""
    largest_row = 1.0
    for column in map(group.column, range(group.num_columns)):
        stored = max(column.total_compressed_size, 1)
        # A long list of one number is stored as a count, and takes its room only when decoded.
        expanded = max(column.total_uncompressed_size, 8 * column.num_values)
        if expanded > _ORDINARY_ROW_BYTES * group.num_rows:
            check_expansion(f"{name}: the column '{column.path_in_schema}'", expanded, stored, _ADVICE)
        largest_row = max(largest_row, expanded / max(group.num_rows, 1))
        if column.has_dictionary_page:  # every row may repeat one value that fills the dictionary
            share = (column.data_page_offset - column.dictionary_page_offset) / stored
            largest_row = max(largest_row, share * column.total_uncompressed_size)
    return max(1, min(MOST_BATCH_ROWS, int(MAX_BYTES / largest_row)))


class MeasuredBatches(io.RawIOBase):
    """The bytes of an Arrow file or stream, of which pyarrow reads a whole batch at a time."""

    def __init__(self, name: str, stream: IO[bytes], stored_size: int) -> None:
        self._what, self._stream, self._stored_size = f"{name}: a batch of rows", stream, stored_size

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        check_expansion(self._what, size, self._stored_size, _ADVICE)
        body = self._stream.read(size)
        check_expansion(self._what, _expanded_size(body), len(body), _ADVICE)
        return body

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()


def _expanded_size(body: bytes) -> int:
    """Sum the lengths that precede a batch's compressed buffers. pyarrow has no way to ask for them."""
    has_metadata = body.startswith(_MESSAGE_START) and not body.startswith(_LEFT_AS_IT_IS)
    first = 8 + int.from_bytes(body[4:8], "little") if has_metadata else 0
    if body[first + 8 : first + 12] not in _FRAME_STARTS and not body.startswith(_LEFT_AS_IT_IS, first):
        return len(body)  # the first buffer shows that the batch is not compressed
    starts = (frame.start() for start in _FRAME_STARTS for frame in re.finditer(re.escape(start), body))
    lengths = (int.from_bytes(body[start - 8 : start], "little") for start in starts if start % 8 == 0)
    return sum(length for length in lengths if length < 1 << 40)  # else the same bytes occur by chance
