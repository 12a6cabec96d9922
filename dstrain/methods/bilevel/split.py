"""Split the tasks by category: meta-train tasks train the model, and meta-test tasks give the outer loss."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from dstrain.data.corpus import Corpus, Portion
from dstrain.errors import UserError, did_you_mean

log = logging.getLogger(__name__)

PAPERS_META_TEST = (
    "Discourse Relation Classification",
    "Entity Relation Classification",
    "Explanation",
    "Fact Verification",
    "Intent Identification",
    "Preposition Prediction",
    "Spelling Error Detection",
    "Stance Detection",
    "Stereotype Detection",
    "Text Matching",
)
_PAPERS_SHARE = 42 / 757


def task_categories(corpus: Corpus) -> dict[str, tuple[str, ...]]:
    """Map each task in the corpus to its categories. A task that has none is a category of its own."""
    categories = {}
    for portion in corpus.portions:
        manifest = portion.entry.manifest
        numbers, firsts = np.unique(portion.column("task"), return_index=True)
        for number, card_number in zip(numbers, portion.column("card")[firsts], strict=True):
            task, card = manifest.tasks[number], manifest.cards[card_number]
            if task is None:
                raise UserError(
                    f"{portion.source.path} has rows without a `task`, which bilevel needs. "
                    "If another column names it, set data.columns.task=NAME."
                )
            categories[task] = (card and card.categories) or (task,)
    return categories


def meta_test_tasks(
    categories: Mapping[str, Sequence[str]], wanted: str | Sequence[str], seed: int
) -> set[str]:
    """Return the tasks that are in any meta-test category.

    Args:
        categories: Each task's categories.
        wanted: A list of categories; `random`, for the same share of them as the paper's share of tasks; or
            `paper`, for those of the paper's that the data has, and as `random` if it has none.
        seed: Keys the random choice.

    Example:
        >>> meta_test_tasks({"a": ["Translation"], "b": ["Explanation"]}, "paper", seed=0)
        {'b'}
    """
    known = sorted({category for listed in categories.values() for category in listed})
    if isinstance(wanted, str):
        chosen = [name for name in PAPERS_META_TEST if name in known] if wanted == "paper" else []
        count = max(1, round(_PAPERS_SHARE * len(known)))
        chosen = chosen or [
            known[index] for index in np.random.RandomState(seed).permutation(len(known))[:count]
        ]
    else:
        chosen = list(wanted)
    if unknown := [name for name in chosen if name not in known]:
        raise UserError(
            f"method.meta_test names '{unknown[0]}', but no training task has that category. "
            f"{did_you_mean(unknown[0], known)}"
        )
    tasks = {task for task, listed in categories.items() if set(listed) & set(chosen)}
    if len(tasks) == len(categories):
        raise UserError(
            f"The meta-test categories ({', '.join(chosen)}) leave no task to train on. "
            "Add tasks of another category, or change method.meta_test."
        )
    log.info(f"Meta-test: {len(tasks)} of {len(categories)} tasks, in {', '.join(chosen)}.")
    return tasks


def only_tasks(corpus: Corpus, tasks: Collection[str], others: str) -> list[Portion]:
    """Return the corpus's portions with only the rows of `tasks`.

    `others` labels the dropped rows in the row counts and in errors, such as "in meta-test tasks".
    """
    portions = []
    for portion in corpus.portions:
        kept = np.array([task in tasks for task in portion.entry.manifest.tasks])[portion.column("task")]
        counts = portion.counts | {others: int((~kept).sum())}
        portions.append(replace(portion, chosen=portion.chosen[kept], counts=counts))
    if not any(map(len, portions)):
        raise UserError(f"All rows that fit are {others}. Raise data.max_length, or change method.meta_test.")
    return portions
