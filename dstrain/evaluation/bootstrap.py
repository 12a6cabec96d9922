"""Resample rows with replacement, for percentile intervals of the scores."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import xxhash

from dstrain.data.example import Example
from dstrain.evaluation.answers import Answer, Metric, Row, statistics
from dstrain.evaluation.functions import MetricFunction

log = logging.getLogger(__name__)

Resampled = dict[str, np.ndarray]
"""By name, a score in each resample. It is NaN where the score is not defined."""
_Scorer = Callable[[np.ndarray], Resampled]
"""Scores resamples, given how often each has drawn each row, as an array [resamples, rows]."""

_COUNTS_AT_ONCE = 1 << 21
_PERCENTILES = (2.5, 97.5)


def resample(
    names: Sequence[Metric], templates: Mapping[str, Sequence[Row]], resamples: int, stream: str
) -> dict[str, Resampled]:
    """Return each template's scores in the same resamples: a row is drawn with all its templates.

    The draws depend only on the number of rows and on `stream`. Different streams are independent.
    """
    places = _row_numbers(templates)
    scorers = {template: [_scorer(name, rows) for name in names] for template, rows in templates.items()}
    parts: dict[str, list[Resampled]] = {template: [] for template in templates}
    for counts in _draws(1 + max(map(max, places.values())), resamples, stream):
        for template, own in scorers.items():
            scored = (scorer(counts[:, places[template]]) for scorer in own)
            parts[template].append({name: values for scores in scored for name, values in scores.items()})
    return {
        template: {name: np.concatenate([part[name] for part in own]) for name in own[0]}
        for template, own in parts.items()
    }


def mean(each: Collection[Resampled]) -> Resampled:
    """Average several sets of scores, resample by resample."""
    return {name: np.mean([scores[name] for scores in each], axis=0) for name in next(iter(each))}


def intervals(scores: Resampled) -> dict[str, list[float] | None]:
    """Return the middle 95% of each score's defined values as `[low, high]`, or None if it has none."""
    defined = {name: values[~np.isnan(values)] for name, values in scores.items()}
    return {
        name: np.percentile(values, _PERCENTILES).tolist() if values.size else None
        for name, values in defined.items()
    }


def warn_of_undefined(each: Sequence[Resampled]) -> None:
    """Warn once for each score that some resamples lack."""
    for name in each[0]:
        if share := max(np.isnan(scores[name]).mean() for scores in each):
            log.warning(f"{name} is not defined on {share:.1%} of the resamples. Its interval omits those.")


def _draws(rows: int, resamples: int, stream: str) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(xxhash.xxh3_64_intdigest(ascii(stream).encode()))
    at_once = max(1, _COUNTS_AT_ONCE // rows)
    for start in range(0, resamples, at_once):
        yield generator.multinomial(rows, np.full(rows, 1 / rows), min(at_once, resamples - start))


def _row_numbers(templates: Mapping[str, Sequence[Row]]) -> dict[str, list[int]]:
    """Number the user's rows. They are matched by content, since a template may have skipped some."""
    numbers: dict[tuple[str, int], int] = {}
    places: dict[str, list[int]] = {}
    for template, rows in templates.items():
        copies: Counter[str] = Counter()
        places[template] = []
        for _, example in rows:
            content = repr([item for item in example.row.items() if item[0] not in Answer.model_fields])
            copies[content] += 1
            places[template].append(numbers.setdefault((content, copies[content]), len(numbers)))
    return places


def _scorer(name: Metric, rows: Sequence[Row]) -> _Scorer:
    answers, examples = [answer for answer, _ in rows], [example for _, example in rows]
    if isinstance(name, MetricFunction):
        return _function_scorer(name, [answer.prediction or "" for answer in answers], examples)
    sufficient = statistics(name, answers, examples)
    table = np.array(sufficient.rows, dtype=float)

    def score(counts: np.ndarray) -> Resampled:
        # Unlike a BLAS product, einsum rounds in the same way on any number of threads.
        sums = np.einsum("sr,rk->sk", counts.astype(float), table).tolist()
        values = zip(sums, counts.sum(axis=1), strict=True)
        return {name: np.array([sufficient.of_sums(own) if drew else math.nan for own, drew in values])}

    return score


def _function_scorer(function: MetricFunction, predictions: list[str], examples: list[Example]) -> _Scorer:
    arguments = function.arguments(predictions, examples)
    undefined = dict.fromkeys(function.call(arguments), math.nan)

    def score_one(counts: np.ndarray) -> dict[str, float]:
        drawn = np.repeat(np.arange(len(counts)), counts).tolist()
        try:
            return function.call({key: [values[row] for row in drawn] for key, values in arguments.items()})
        except Exception:  # such as a correlation, on a resample whose rows are all alike
            return undefined

    def score(counts: np.ndarray) -> Resampled:
        each = list(map(score_one, counts))
        return {name: np.array([scores[name] for scores in each]) for name in undefined}

    return score
