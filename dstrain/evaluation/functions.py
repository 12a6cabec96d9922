"""Metrics that are the caller's own functions: how they are named and called, and what they must return."""

import inspect
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from numbers import Real
from typing import Any

from dstrain.config.arguments import shown
from dstrain.data.example import Example
from dstrain.errors import UserError
from dstrain.evaluation.metrics import texts_to_compare

Function = Callable[..., Any]
Metrics = Sequence[str | Function | Mapping[str, Function]] | Mapping[str, Function]
"""Names of built-in metrics and functions. In a dict, a function's key names its score."""

_TEXTS = ("predictions", "references")
_EXTRAS = ("all_references", "rows")

log = logging.getLogger(__name__)


class MetricFunction:
    """A function of `(predictions, references)` that gives a number, or a dict of numbers."""

    def __init__(self, name: str, function: Function) -> None:
        self.name, self._function = name, function
        self._keys: set[str] | None = None
        try:
            signature = inspect.signature(function)
        except ValueError:  # some functions written in C have none
            signature = inspect.signature(lambda *texts: None)
        parameters = signature.parameters
        self.extras = [extra for extra in _EXTRAS if extra in parameters]
        """The optional arguments that the function asks for."""
        # By keyword where the names allow it, so that `(references, predictions)` is not taken backwards.
        self._by_keyword = all(
            text in parameters and parameters[text].kind is not inspect.Parameter.POSITIONAL_ONLY
            for text in _TEXTS
        )
        try:
            self._call(signature.bind, dict.fromkeys((*_TEXTS, *_EXTRAS)))
        except TypeError as error:
            raise UserError(
                f"The metric {name} must take two lists, (predictions, references), but: {error}."
            ) from None

    def score(self, predictions: Sequence[str], examples: Sequence[Example]) -> dict[str, float]:
        """Return the function's scores by name. An exception of its own passes through."""
        return self.call(self.arguments(predictions, examples))

    def arguments(self, predictions: Sequence[str], examples: Sequence[Example]) -> dict[str, list[Any]]:
        """Return the lists that the function takes, by name, each with an item for each row."""
        texts, right = texts_to_compare(predictions, examples)
        if not (self._keys or self.extras) and any(len(own) > 1 for own in right):
            log.warning(
                f"The metric {self.name} gets only the first of a row's references. "
                "For all of them, give it the parameter all_references."
            )
        values: dict[str, Any] = {"predictions": texts, "references": [own[0] for own in right]}
        values |= {"all_references": list(map(list, right)), "rows": [dict(one.row) for one in examples]}
        return {name: values[name] for name in (*_TEXTS, *self.extras)}

    def call(self, arguments: Mapping[str, list[Any]]) -> dict[str, float]:
        """Call the function, with lists of its own since it may change them, and check what it returns."""
        result = self._call(self._function, {name: list(values) for name, values in arguments.items()})
        scores = result if isinstance(result, Mapping) and result else {self.name: result}
        numbers = {str(key): self._number(value, key) for key, value in scores.items()}
        self._keys = self._keys or set(numbers)
        if numbers.keys() != self._keys:
            raise UserError(
                f"The metric {self.name} returned {sorted(self._keys)} for some rows, and {sorted(numbers)} "
                "for others. It must always return the same keys."
            )
        return numbers

    def _call(self, function: Function, values: Mapping[str, Any]) -> Any:
        positional, named = ((), [*_TEXTS, *self.extras]) if self._by_keyword else (_TEXTS, self.extras)
        return function(*(values[name] for name in positional), **{name: values[name] for name in named})

    def _number(self, value: Any, key: Any) -> float:
        number = value.item() if getattr(value, "ndim", None) == 0 else value  # NumPy's and PyTorch's
        if not (isinstance(number, Real) and math.isfinite(number)):
            raise UserError(
                f"The metric {self.name} returned {shown(number)}{f' as {key!r}' * (key != self.name)}. "
                "It must return one finite number for all the rows, or a dict of such numbers."
            )
        return float(number)


def split_metrics(metrics: Metrics) -> tuple[list[str], list[MetricFunction]]:
    """Return the names of the built-in metrics, and the functions, each with a name of its own.

    Example:
        >>> names, functions = split_metrics(["bleu", lambda p, r: 1, lambda p, r: 2, {"f1": lambda p, r: 3}])
        >>> names, [function.name for function in functions]
        (['bleu'], ['lambda', 'lambda_2', 'f1'])
    """
    entries = [metrics] if isinstance(metrics, Mapping) else metrics
    names = [entry for entry in entries if isinstance(entry, str)]
    functions: list[MetricFunction] = []
    for entry in entries:
        if isinstance(entry, Mapping):
            functions += [MetricFunction(str(name), function) for name, function in entry.items()]
        elif not isinstance(entry, str):
            taken = {*names, *(function.name for function in functions)}
            functions.append(MetricFunction(_free_name(entry, taken), entry))
    if not (names or functions):
        raise UserError("metrics is empty. Name a metric, such as bleu, or give a function.")
    return names, functions


def _free_name(function: Function, taken: set[str]) -> str:
    inner = getattr(function, "func", function)  # a functools.partial
    name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
    numbered = (f"{name}_{number}" if number > 1 else name for number in count(1))
    return next(option for option in numbered if option not in taken)


def merged(scores: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """Join two nested dicts of scores. Two scores of one name raise `UserError`."""
    result = dict(scores)
    for key, value in more.items():
        if key in result and not (isinstance(value, Mapping) and isinstance(result[key], Mapping)):
            raise UserError(f"Two results are called '{key}'. Give your metric's score another name.")
        result[key] = merged(result[key], value) if key in result else value
    return result
