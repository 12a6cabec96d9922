"""Build few-shot prompts. The shots become earlier turns, which a method lays out as any conversation."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from dstrain.data.example import Example
from dstrain.errors import UserError


def with_shots(examples: Sequence[Example], pool: Sequence[Example], count: int, seed: int) -> list[Example]:
    """Return each example with `count` solved rows from `pool` added to its history.

    The shots are drawn from the example's own task or, if the pool lacks that task, from the rows without
    one. An example without a task may draw on the whole pool. No shot has the example's own prompt.
    """
    for row in (*examples, *pool):
        if row.is_text:
            raise UserError(
                f"{row.origin} is plain text, but --shots needs rows with a prompt. Leave it out."
            )
    by_task = defaultdict(list)
    for shot in pool:
        by_task[shot.task].append(shot)
    repeats = Counter(shot.prompt for shot in pool)
    prompted = []
    for index, example in enumerate(examples):
        candidates = by_task[example.task] or (pool if example.task is None else by_task[None])
        enough = min(count + repeats[example.prompt], len(candidates))
        drawn = random.Random(f"{seed} {index}").sample(candidates, enough)
        shots = [shot for shot in drawn if shot.prompt != example.prompt][:count]
        if len(shots) < count:
            raise UserError(
                f"{example.origin}: --shots is {count}, but only {len(shots)} other rows of its task are "
                "there to draw from. Lower it, or give more rows with --shots-from."
            )
        prompted.append(_after(shots, example))
    return prompted


def _after(shots: Sequence[Example], example: Example) -> Example:
    system = [turn for turn in example.history if turn.role == "system"]
    solved = [[turn for turn in [*shot.context, shot.reply] if turn.role != "system"] for shot in shots]
    own = [turn for turn in example.history if turn.role != "system"]
    return replace(example, history=(*system, *chain(*solved), *own), shots=tuple(map(len, solved)))
