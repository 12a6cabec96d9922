"""Iterate over the rows of a list, a pandas DataFrame or a `datasets.Dataset`, without copying them all."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dstrain.config.arguments import shown
from dstrain.data.formats.record import BadRow
from dstrain.data.memory.values import check_names, is_instance
from dstrain.errors import UserError

Rows = Iterable[Any]
"""Rows in memory: a list or another iterable of dicts, a pandas DataFrame or a `datasets.Dataset`."""

_MEDIA_FEATURES = ("Image", "Audio", "Video", "Pdf", "Nifti")
_LIST_FEATURES = ("List", "LargeList", "Sequence")


def is_collection(value: Any) -> bool:
    """Return whether `value` holds items, as rows in memory do. A text, a path and a dict do not count."""
    if isinstance(value, str | bytes | os.PathLike | Mapping) or hasattr(value, "model_fields_set"):
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def each_item(rows: Any, name: str) -> Iterator[Any]:
    """Return an iterator over the items of `rows`, or raise `UserError`. `name` is the argument's."""
    if is_instance(rows, "pandas", "DataFrame"):
        return _frame_rows(rows, name)
    if is_instance(rows, "datasets", "Dataset", "IterableDataset"):
        return _dataset_rows(rows, name)
    refuse_other_tables(rows, name)
    if isinstance(rows, set | frozenset):
        raise UserError(f"{name} is a set, whose order changes from run to run. Give a list.")
    if not is_collection(rows):
        raise UserError(
            f"{name} is {shown(rows)}, but it must be a list of dicts, a DataFrame or a datasets.Dataset."
        )
    return iter(rows)


def refuse_other_tables(value: Any, name: str) -> None:
    """Raise `UserError` for a table that gives its splits or its columns, not its rows, when iterated."""
    if is_instance(value, "datasets", "DatasetDict", "IterableDatasetDict"):
        splits = ", ".join(f"dataset['{split}']" for split in value)
        raise UserError(f"{name} is a {type(value).__name__}. Give one of its splits: {splits}.")
    if (
        isinstance(value, Mapping)
        and value
        and "rows" not in value
        and all(map(is_collection, value.values()))
    ):
        raise UserError(
            f"{name} is a dict of columns. Give a list of rows as dicts, or pandas.DataFrame(columns)."
        )
    if is_instance(value, "pyarrow", "Table", "RecordBatch"):
        raise UserError(f"{name} is a table of pyarrow. Give datasets.Dataset(pyarrow.table(table)).")
    if is_instance(value, "polars", "DataFrame"):
        raise UserError(f"{name} is a table of polars. Give datasets.Dataset.from_polars(frame).")


def _frame_rows(frame: Any, name: str) -> Iterator[dict[str, Any]]:
    names = [_column_name(label) for label in frame.columns]
    # Column by column, since `iterrows` gives a row one type, and would turn 4 into 4.0.
    columns = [frame.iloc[:, place].array for place in range(len(names))]
    for level, label in enumerate(frame.index.names):
        if label is not None and str(label) not in names:  # as after set_index or groupby
            names.append(str(label))
            columns.append(frame.index.get_level_values(level).array)
    try:
        check_names(names)
    except BadRow as problem:
        raise UserError(f"Among the columns of {name}, {problem}") from None
    return (dict(zip(names, map(_frame_cell, cells), strict=True)) for cells in zip(*columns, strict=True))


def _frame_cell(cell: Any) -> Any:
    """Undo what Arrow did to a list of objects, which pandas then holds as an array."""
    return _as_given(list(cell), None) if isinstance(cell, np.ndarray) and cell.ndim == 1 else cell


def _column_name(label: Any) -> str:
    return ".".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def _dataset_rows(dataset: Any, name: str) -> Iterator[dict[str, Any]]:
    features, view = dataset.features or {}, getattr(dataset, "format", None)
    if view is None:  # an IterableDataset
        dataset = dataset.with_format(None)
    elif view["type"] != "custom":  # a transform is part of the rows, but NumPy's or PyTorch's types are not
        columns = list(features) if view["output_all_columns"] else view["columns"]
        dataset, features = dataset.with_format(None, columns), {key: features[key] for key in columns}
        for column, feature in features.items():
            if is_instance(feature, "datasets", *_MEDIA_FEATURES):
                raise UserError(
                    f"The column '{column}' of {name} is no text, but {type(feature).__name__}. "
                    f"If the text stands alone, give dataset.remove_columns('{column}')."
                )
    return ({key: _as_given(cell, features.get(key)) for key, cell in row.items()} for row in dataset)


def _as_given(value: Any, feature: Any, in_list: bool = False) -> Any:
    """Undo what Arrow's types did to a value, as the reader of Arrow files does."""
    if isinstance(value, dict) and isinstance(feature, dict | None):
        # Each turn, tool and call has been given all the keys that any other uses, as nulls.
        kept = {key: item for key, item in value.items() if item is not None or not in_list}
        return {key: _as_given(item, (feature or {}).get(key), in_list) for key, item in kept.items()}
    if isinstance(value, list) and is_instance(feature, "datasets", *_LIST_FEATURES):
        return [_as_given(item, feature.feature, True) for item in value]
    if feature is None and (isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)):
        return [_as_given(item, None, True) for item in value]
    if type(value) is int and is_instance(feature, "datasets", "ClassLabel"):
        return feature.names[value] if 0 <= value < len(feature.names) else None
    if type(value) is float and getattr(feature, "dtype", None) == "float32":
        return np.float32(value)
    return value
