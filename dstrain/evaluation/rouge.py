"""ROUGE for text in any script. The tokenizer of rouge-score itself drops every letter outside a to z."""

from collections.abc import Sequence
from functools import lru_cache

from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer

from dstrain.evaluation.words import is_english_script, words

_stemmed = lru_cache(maxsize=1 << 16)(DefaultTokenizer(use_stemmer=True).tokenize)


class _AnyScript:
    def tokenize(self, text: str) -> list[str]:
        return [piece for word in words(text) for piece in (_stemmed(word) if word.isascii() else [word])]


def rouge(kind: str, predictions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """Return for each row the best F1 among its references, from 0 to 1.

    `kind` is "rouge1", "rouge2" or "rougeL". English rows get exactly rouge-score's figure, with stemming.
    """
    stock, general = RougeScorer([kind], use_stemmer=True), RougeScorer([kind], tokenizer=_AnyScript())

    def f1(prediction: str, reference: str) -> float:
        scorer = stock if is_english_script([prediction, reference]) else general
        return scorer.score(reference, prediction)[kind].fmeasure

    rows = zip(predictions, references, strict=True)
    return [max(f1(prediction, text) for text in right) for prediction, right in rows]
