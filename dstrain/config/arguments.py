"""Check a public function's arguments against its annotations, so that a wrong type is a `UserError`."""

import functools
import inspect
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel

from dstrain.errors import UserError, did_you_mean

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_WRONG: Any = object()
_NAMES: dict[Any, str] = {
    str: "a string",
    Path: "a path",
    os.PathLike: "a path",
    int: "an integer",
    float: "a number",
    bool: "True or False",
    NoneType: "None",
    Mapping: "a dict",
    Callable: "a function",
}


def checked(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make a function raise `UserError` for arguments that its signature does not take.

    It gets NumPy's numbers as Python's, since they may go to other ranks as JSON. An annotation in quotes is
    not checked.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checking(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            unknown = [key for key in kwargs if key not in signature.parameters and repr(key) in str(error)]
            hint = f" {did_you_mean(unknown[0], signature.parameters)}" if unknown else ""
            raise UserError(f"{function.__name__}(): {error}.{hint}") from None
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                bound.arguments[name] = [
                    as_type(item, parameter.annotation, f"One of {name}") for item in value
                ]
            elif parameter.kind is parameter.VAR_KEYWORD:
                bound.arguments[name] = {key: plain_numbers(item) for key, item in value.items()}
            else:
                bound.arguments[name] = as_type(value, parameter.annotation, name)
        return function(*bound.args, **bound.kwargs)

    return checking


def as_type(value: Any, annotation: Any, name: str) -> Any:
    """Return the argument `name` as the annotated type, or raise `UserError`.

    Example:
        >>> as_type(range(2), Sequence[int], "sweep")
        [0, 1]
        >>> as_type("2", int | None, "ranks")
        Traceback (most recent call last):
        dstrain.errors.UserError: ranks is '2', but it must be an integer or None.
    """
    if (converted := _converted(value, annotation)) is not _WRONG:
        return converted
    is_one_item = isinstance(value, str | os.PathLike | Real) or callable(value)
    hint = " Put it in a list." * (is_one_item and _converted([value], annotation) is not _WRONG)
    if Iterable[Any] in get_args(annotation):  # rows, of which any list would pass here
        hint = ""
    raise UserError(f"{name} is {shown(value)}, but it must be {_described(annotation)}.{hint}")


def check_at_least(least: int, **arguments: float | None) -> None:
    """Raise `UserError` for an argument that is given, and is below `least`."""
    for name, value in arguments.items():
        if value is not None and value < least:
            raise UserError(f"{name} is {value}, but it must be at least {least}.")


def plain_numbers(value: Any) -> Any:
    """Return a NumPy or PyTorch scalar, or those in a dict, as Python's own. Other values are unchanged."""
    if type(value) is dict:
        return {key: plain_numbers(item) for key, item in value.items()}
    is_scalar = type(value).__module__ in ("numpy", "torch") and getattr(value, "ndim", 1) == 0
    return value.item() if is_scalar else value


def shown(value: Any) -> str:
    """Return a short form of any value, for a message."""
    is_plain = type(value).__module__ in ("builtins", "pathlib", "numpy") and not callable(value)
    return reprlib.repr(value) if is_plain else f"a {type(value).__name__}"


def _options(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _converted(value: Any, annotation: Any) -> Any:
    if annotation in (Any, inspect.Parameter.empty) or isinstance(annotation, str):
        return value
    options = _options(annotation)
    if type(value) in options:
        return value
    each = (_as_one(plain_numbers(value), option) for option in options)
    return next((converted for converted in each if converted is not _WRONG), _WRONG)


def _as_one(value: Any, annotation: Any) -> Any:
    kind, inner = get_origin(annotation) or annotation, get_args(annotation)
    if kind is bool:
        return bool(value) if value is None or (isinstance(value, int) and value in (0, 1)) else _WRONG
    if kind in (int, float):
        if kind is int and isinstance(value, float) and value.is_integer():  # such as 5e9
            return int(value)
        is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
        return value if is_number else _WRONG
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind in (Iterable, Sequence):
        if isinstance(value, str | bytes | Mapping | BaseModel) or not isinstance(value, Iterable):
            return _WRONG
        if inner == (Any,):  # rows are read once, and not here
            return value
        items = [_converted(item, inner[0]) for item in value]
        return _WRONG if any(item is _WRONG for item in items) else items
    if kind is Mapping and isinstance(value, Mapping):
        return _WRONG if any(_converted(item, inner[1]) is _WRONG for item in value.values()) else value
    return value if isinstance(value, kind) else _WRONG


def _described(annotation: Any) -> str:
    *others, last = dict.fromkeys(map(_name, _options(annotation)))
    return f"{', '.join(others)} or {last}" if others else last


def _name(annotation: Any) -> str:
    kind, inner = get_origin(annotation) or annotation, get_args(annotation)
    if kind in (Iterable, Sequence):
        return "rows in memory" if inner == (Any,) else f"a list (each item {_described(inner[0])})"
    if kind is Mapping and inner[1] is not Any:
        return f"a dict (each value {_described(inner[1])})"
    return _NAMES.get(kind) or f"a {kind.__module__}.{kind.__name__}"
