"""Tensors that are computed only when they are read, and then only in the rows that are asked for.

Code that is written for whole tensors, such as transformers' weight conversions, can run on them unchanged.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dstrain.storage.tensors import TensorSource, read_by_rows

aten = torch.ops.aten

Rows = Callable[[int, int], Tensor]


class LazyTensor(Tensor):
    """A tensor of which `rows(first, end)` computes a range of the first dimension. A scalar has one row.

    To stack, concatenate, split or transpose such tensors keeps that so. Any other operation reads its
    inputs whole, each time that its result is read. None may work in place.

    Example:
        >>> def counting(start):
        ...     return LazyTensor((2,), torch.int64, lambda first, end: start + torch.arange(first, end))
        >>> torch.stack([counting(0), counting(10), counting(20)]).rows(1, 2).tolist()
        [[10, 11]]
    """

    rows: Rows

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, rows: Rows) -> "LazyTensor":
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)
        tensor.rows = rows
        return tensor

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, rows: Rows) -> None:
        pass

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operation._schema.is_mutable:
            raise NotImplementedError(f"{operation} changes a tensor in place")

        def run(replace: Callable[[Tensor], Tensor]) -> Any:
            given, named = tree_map_only(Tensor, replace, (args, kwargs or {}))
            return operation(*given, **named)

        result = run(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        outputs = [result] if isinstance(result, Tensor) else result
        starts = accumulate((len(torch.atleast_1d(output)) for output in outputs), initial=0)

        def rows(index: int, offset: int, first: int, end: int) -> Tensor:
            if operation is aten.stack.default and _dimension(args, 1, outputs[0]) == 0:
                return torch.stack([_whole(tensor) for tensor in args[0][first:end]])
            if operation is aten.cat.default and _dimension(args, 1, outputs[0]) == 0:
                return _joined_rows(args[0], first, end)
            if operation in _SPLITS and _dimension(args, 2, outputs[0]) == 0:
                return _rows(args[0], offset + first, offset + end)
            by_rows = _keeps_rows_apart(operation, args, outputs[0])
            values = run(partial(_rows, first=first, end=end) if by_rows else _whole)
            values = values if isinstance(values, Tensor) else values[index]
            return values if by_rows else torch.atleast_1d(values)[first:end]

        lazy = [
            LazyTensor(output.shape, output.dtype, partial(rows, index, offset))
            for index, (output, offset) in enumerate(zip(outputs, starts, strict=False))
        ]
        return lazy[0] if isinstance(result, Tensor) else lazy


_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


def _dimension(args: Sequence[Any], position: int, output: Tensor) -> int:
    return args[position] % output.dim() if position < len(args) else 0


def _keeps_rows_apart(operation: Any, args: Sequence[Any], output: Tensor) -> bool:
    if operation is aten.transpose.int:
        return 0 not in (_dimension(args, 1, output), _dimension(args, 2, output))
    return operation in (aten.cat.default, *_SPLITS)  # the caller has dealt with those along the rows


def _rows(tensor: Tensor, first: int, end: int) -> Tensor:
    if isinstance(tensor, LazyTensor):
        return tensor.rows(first, end).contiguous()
    return torch.atleast_1d(tensor)[first:end]


def _whole(tensor: Tensor) -> Tensor:
    return _rows(tensor, 0, tensor.shape[0] if tensor.shape else 1).view(tensor.shape)


def _joined_rows(tensors: Sequence[Tensor], first: int, end: int) -> Tensor:
    pieces, offset = [], 0
    for tensor in tensors:
        low, high = max(first - offset, 0), min(end - offset, tensor.shape[0])
        if low < high:
            pieces.append(_rows(tensor, low, high))
        offset += tensor.shape[0]
    return torch.cat(pieces)


def lazy_tensor(source: TensorSource, name: str, dtype: torch.dtype = torch.float32) -> LazyTensor:
    """Return the tensor `name` of `source`, unread. `dtype` only labels it: its values are not cast."""
    shape = source.shapes[name]
    width = math.prod(shape[1:])

    def rows(first: int, end: int) -> Tensor:
        return source.read(name, first * width, end * width).view(end - first, *shape[1:])

    return LazyTensor(shape, dtype, rows)


class LazySource:
    """A `TensorSource` of lazy tensors."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.dtypes = {name: tensor.dtype for name, tensor in tensors.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if start >= stop:
            return torch.empty(0)
        return read_by_rows(self.shapes[name], start, stop, partial(_rows, self._tensors[name]))
