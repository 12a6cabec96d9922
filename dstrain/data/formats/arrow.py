"""Parquet and Arrow files, read a batch at a time."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from dstrain.data.formats.arrow_limits import MeasuredBatches, batch_rows
from dstrain.data.formats.file import DataFile
from dstrain.data.formats.record import (
    BLOCK_SIZE,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    BadRow,
    Block,
    Record,
    Struct,
    grouped,
    is_too_deep,
    size_of,
)
from dstrain.errors import UserError, first_line

Batch: TypeAlias = pa.RecordBatch | pa.Table

_NO_THREADS = pa.ipc.IpcReadOptions(use_threads=False)


def read_arrow(file: DataFile) -> Iterator[Block]:
    """Yield the rows of a Parquet file, an Arrow file or an Arrow stream."""
    return read_batches(str(file.path), _batches(file))


def _batches(file: DataFile) -> Iterator[pa.RecordBatch]:
    name = str(file.path)
    if file.magic.startswith(b"PAR1"):
        with file.seekable() as stream:
            parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            for group in range(parquet.num_row_groups):
                rows = batch_rows(name, parquet.metadata.row_group(group))
                yield from parquet.iter_batches(rows, [group], use_threads=False)
    elif file.magic.startswith(b"ARROW1"):
        with file.seekable() as stream:
            reader = pa.ipc.open_file(MeasuredBatches(name, stream, file.stored_size), options=_NO_THREADS)
            yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        with file.binary() as stream:
            yield from pa.ipc.open_stream(
                MeasuredBatches(name, stream, file.stored_size), options=_NO_THREADS
            )


def read_batches(name: str, batches: Iterable[Batch]) -> Iterator[Block]:
    """Yield the rows of Arrow batches in JSON's types, with class labels as names. `name` is their origin."""
    return grouped(_slices(name, batches), partial(_records, name))


@contextmanager
def _explaining_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{name} is cut short or damaged ({first_line(error)}). Copy it again.") from None


def _slices(name: str, batches: Iterable[Batch]) -> Iterator[tuple[int, tuple[int, Batch]]]:
    """Cut batches into slices of about a block. Yield each one's size, its first row's number, and it."""
    number = 1
    with _explaining_damage(name):
        for batch in filter(len, batches):
            row_size = _row_size(batch)
            step = math.ceil(BLOCK_SIZE / row_size)
            for start in range(0, len(batch), step):
                rows = batch.slice(start, step)
                yield math.ceil(row_size * len(rows)), (number + start, rows)
            number += len(batch)


def _row_size(batch: Batch) -> float:
    """Return the mean size of a batch's rows, with the values that a categorical column only points to."""
    categories = [column.dictionary for column in batch.columns if isinstance(column, pa.DictionaryArray)]
    pointed_to = sum(values.nbytes / max(len(values), 1) for values in categories)
    return max(batch.nbytes / len(batch) + pointed_to, batch.num_columns, 1)


def _records(name: str, slices: list[tuple[int, Batch]]) -> Iterator[Record]:
    with _explaining_damage(name):
        for first, batch in slices:
            labels = _class_names(batch.schema)
            for number, row in enumerate(_with_short_floats(batch).to_pylist(), first):
                for column, names in labels.items():
                    row[column] = names.get(row[column])
                yield Record(f"{name}, row {number}", _checked(row))


def _class_names(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """Return each class label column's names by number. `datasets` keeps those in the schema."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in info.get("features", {}).items()
        if column in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _with_short_floats(batch: Batch) -> Batch:
    """Widen float32 by way of its digits, so that 0.1 does not become 0.10000000149."""
    for index, field in enumerate(batch.schema):
        if field.type == pa.float32():
            batch = batch.set_column(index, field.name, batch[index].cast(pa.string()).cast(pa.float64()))
    return batch


def _checked(row: dict[str, Any]) -> dict[str, Any] | BadRow:
    if is_too_deep(row):
        return BadRow(TOO_DEEP)
    row = _plain(row)
    return BadRow(TOO_LONG) if size_of(row) > MAX_ROW_CHARACTERS else row


def _plain(value: Any) -> Any:
    """Convert a value to JSON's types."""
    match value:
        case str() | int() | None:
            return value
        case float():
            return value if math.isfinite(value) else None if math.isnan(value) else str(value)
        case dict():
            struct = Struct((key, _plain(item)) for key, item in value.items())
            if binary := [key for key, item in value.items() if type(item) is bytes and struct[key] is None]:
                struct.binary = tuple(binary)
            return struct
        case list() | tuple():
            return [_plain(item) for item in value]
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return None
    return str(value)
