"""Scores of predicted texts against their references, each from 0 to 100."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any

from dstrain.data.example import Example
from dstrain.data.message import END_THINK, split_thought
from dstrain.errors import UserError, did_you_mean
from dstrain.evaluation.statistics import Statistics, percentage
from dstrain.evaluation.words import bleu_tokenizer, words

References = Sequence[Sequence[str]]
"""For each prediction, every text that would be right."""

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_ANSWER_MARK = "####"
"""What GSM8K puts before the answer."""


def _bleu(
    predictions: Sequence[str], references: References, order: int = 4, cased: bool = True
) -> Statistics:
    from sacrebleu.metrics import BLEU

    tokenizer = bleu_tokenizer([right[0] for right in references])
    bleu = BLEU(lowercase=not cased, tokenize=tokenizer, max_ngram_order=order)
    # A row without a right answer must not lend its length to the others, against the brevity penalty.
    predictions = [text if right[0] else "" for text, right in zip(predictions, references, strict=True)]
    return _sacrebleu(bleu, predictions, references)


def _chrf(predictions: Sequence[str], references: References) -> Statistics:
    from sacrebleu.metrics import CHRF

    return _sacrebleu(CHRF(), predictions, references)


def _sacrebleu(metric: Any, predictions: Sequence[str], references: References) -> Statistics:
    """Take the two halves of `corpus_score` apart, as sacreBLEU's own bootstrap does."""
    rows = metric._extract_corpus_statistics(predictions, list(zip_longest(*references)))
    # BLEU is an exponential, which rounds a perfect score to just above 100.
    return Statistics(rows, lambda sums: min(metric._compute_score_from_stats(sums).score, 100.0))


def _rouge(kind: str, predictions: Sequence[str], references: References) -> Statistics:
    from dstrain.evaluation.rouge import rouge

    return percentage(rouge(kind, predictions, references))


def _exact_match(predictions: Sequence[str], references: References) -> Statistics:
    rows = zip(predictions, references, strict=True)
    return percentage(text.strip() in filter(None, map(str.strip, right)) for text, right in rows)


def final_number(text: str) -> Decimal | None:
    """Extract a text's numeric answer: the first number after `####`, or without that mark the last one.

    Example:
        >>> final_number("3 boxes of 400 make $1,200."), final_number("#### 7, not 8"), final_number("none")
        (Decimal('1200'), Decimal('7'), None)
    """
    reasoning, mark, answer = text.replace("−", "-").replace("$", "").partition(_ANSWER_MARK)
    numbers = _NUMBER.findall(answer)[:1] if mark else _NUMBER.findall(reasoning)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def _number_match(predictions: Sequence[str], references: References) -> Statistics:
    rows = zip(map(final_number, predictions), references, strict=True)
    return percentage(number is not None and number in map(final_number, right) for number, right in rows)


def _distinct_2(predictions: Sequence[str], references: References) -> Statistics:
    """A row counts the pairs that no other has, and the shared ones are a constant, as in the jackknife.

    Counting a resample's distinct pairs would put the interval far too low, since a resample repeats rows.
    """
    pairs = [list(pairwise(words(text))) for text in predictions]
    holders = Counter(pair for own in pairs for pair in set(own))
    shared = sum(count > 1 for count in holders.values())
    rows = [(sum(holders[pair] == 1 for pair in set(own)), len(own)) for own in pairs]
    return Statistics(rows, lambda sums: min(100 * (sums[0] + shared) / sums[1], 100.0) if sums[1] else 0.0)


METRICS: dict[str, Callable[[Sequence[str], References], Statistics]] = {
    "bleu": _bleu,
    "bleu_uncased": partial(_bleu, cased=False),
    "bleu_2": partial(_bleu, order=2),
    "bleu_2_uncased": partial(_bleu, order=2, cased=False),
    "chrf": _chrf,
    "rouge_1": partial(_rouge, "rouge1"),
    "rouge_2": partial(_rouge, "rouge2"),
    "rouge_l": partial(_rouge, "rougeL"),
    "exact_match": _exact_match,
    "number_match": _number_match,
    "distinct_2": _distinct_2,
}


def check_metrics(names: Iterable[str], more: Iterable[str] = ()) -> None:
    """Raise `UserError` for a name that is neither in `METRICS` nor among the caller's own, `more`."""
    known = {*METRICS, *more}
    for name in names:
        if name not in known:
            raise UserError(f"There is no metric '{name}'. {did_you_mean(name, known)}")


def right_answers(example: Example) -> tuple[str, ...]:
    """Return the example's references or, if it has none, its response alone, with any calls as JSON."""
    calls = [f'{{"name": "{call.name}", "arguments": {call.arguments}}}' for call in example.tool_calls]
    parts = [example.response, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    response = "\n".join(filter(None, parts))
    # A blank is no answer. A row that has no other keeps "", which nothing matches.
    return tuple(filter(str.strip, example.references)) or (response if response.strip() else "",)


def _without_thought(prediction: str, right: Sequence[str]) -> str:
    """Return a prediction without the thought that opens it, unless the right answers hold one too."""
    return prediction if any(END_THINK in answer for answer in right) else split_thought(prediction)[1]


def texts_to_compare(predictions: Sequence[str], examples: Sequence[Example]) -> tuple[list[str], References]:
    """Return the predictions as the text metrics see them, and each one's right answers."""
    references = list(map(right_answers, examples))
    return list(map(_without_thought, predictions, references)), references


def score(names: Iterable[str], predictions: Sequence[str], examples: Sequence[Example]) -> dict[str, float]:
    """Compute the text metrics `names` over one prediction for each example.

    Example:
        >>> score(["exact_match"], ["4", "7"], [Example("2 + 2?", "4"), Example("3 + 3?", "6")])
        {'exact_match': 50.0}
    """
    predictions, references = texts_to_compare(predictions, examples)
    return {name: METRICS[name](predictions, references).score for name in names}
