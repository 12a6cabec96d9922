"""Lay out rows for training: each assistant turn that has a weight is scored in exactly one example."""

import itertools
from collections.abc import Sequence

from dstrain.config.data import setting
from dstrain.data import tally as reasons
from dstrain.data.checks import UnfitRow, check_trainable
from dstrain.data.example import Example
from dstrain.data.fitting import Limits, fit
from dstrain.data.tally import Tally
from dstrain.data.text import chunk_examples, chunks
from dstrain.data.tokens import Layout, Tokens
from dstrain.data.turns import trained_places, turns, until_turn
from dstrain.errors import UserError

LaidOut = list[tuple[Example, Tokens]]


def lay_out_rows(layout: Layout, rows: Sequence[Example], skips: bool, tally: Tally) -> list[LaidOut]:
    """Return each row's examples with their tokens. With `skips`, a row that is unfit has none."""
    try:
        return _lay_out(layout, rows, tally)
    except UnfitRow as error:
        if not skips:
            raise UserError(f"{error} To skip such rows, set {setting('skip_bad_rows', 'true')}.") from None
        if len(rows) > 1:
            return [lay_out_rows(layout, [row], skips, tally)[0] for row in rows]
        tally.add(reasons.UNFIT, rows[0].origin, str(error).removeprefix(rows[0].origin).lstrip(":, "))
        return [[]]


def within_limits(
    example: Example, whole: Tokens, layout: Layout, limits: Limits, tally: Tally
) -> list[tuple[Example, Tokens]]:
    """Return what is trained of an example: nothing, the example as it fits, or the parts of a long one."""
    fitted = fit(example, whole, layout, limits, tally)
    if not (fitted and example.is_text):
        return fitted
    cut = chunks(whole, limits.max_length, getattr(layout, "closes_chunks", False))
    parts = chunk_examples(example, cut, layout)
    for part in parts[1:]:
        tally.add(reasons.ADDED_CHUNK, part.origin)
    return list(zip(parts, cut, strict=True))


def _lay_out(layout: Layout, rows: Sequence[Example], tally: Tally) -> list[LaidOut]:
    for row in rows:
        check_trainable(layout, row)
    splits = getattr(layout, "splits_turns", False)
    each = [list(turns(row)) if splits else [_until_last_trained(row)] for row in rows]
    tokens = iter(layout([example for examples in each for example in examples]))
    laid_out = [[(example, next(tokens)) for example in examples] for examples in each]
    if getattr(layout, "joins_turns", False):
        laid_out = [_with_earlier_turns(layout, row, *own) for row, own in zip(rows, laid_out, strict=True)]
    for example, own in itertools.chain(*laid_out):
        _check_weights_were_used(example, own)
    for row, examples in zip(rows, laid_out, strict=True):
        _count(layout, row, examples, tally)
    return laid_out


def _check_weights_were_used(example: Example, tokens: Tokens) -> None:
    """Refuse the tokens of a plug-in's layout that scores earlier turns, whatever their weight."""
    others = [turn.weight for turn in (*example.history, *example.tool_turns) if turn.role == "assistant"]
    if set(others) - {example.weight} and tokens.turns > 1 + others.count(example.weight):
        raise UnfitRow(
            "the row's turns have different weights, and the method's layout scores them alike."
        ).at(example.origin)


def _until_last_trained(row: Example) -> Example:
    if row.reply.is_trained or not (places := trained_places(row)):
        return row
    return until_turn(row, places[-1])


def _with_earlier_turns(layout: Layout, row: Example, last: tuple[Example, Tokens]) -> LaidOut:
    """Lay the conversation out again, as far as the last turn that is not scored yet, until none is left."""
    laid_out, places = [last], trained_places(row) if row.history or row.tool_turns else []
    while places := places[: -max(1, laid_out[-1][1].turns)]:
        example = until_turn(row, places[-1])
        # A turn that answers no prompt is dropped and counted later, and a template may refuse it.
        laid_out.append((example, layout([example])[0] if example.prompt.strip() else Tokens.join()))
    return laid_out[::-1]


def _count(layout: Layout, row: Example, laid_out: LaidOut, tally: Tally) -> None:
    for reason, detail in (layout.notes(row) if hasattr(layout, "notes") else {}).items():
        tally.add(reason, row.origin, detail)
    for example, _ in laid_out[:-1]:
        tally.add(reasons.ADDED_TURN, example.origin)
    if not (row.history or row.tool_turns):
        return
    replies = [turn for turn in row.messages if turn.role == "assistant"]
    splits = getattr(layout, "splits_turns", False)
    for turn in replies if any(turn.is_trained for turn in replies) else ():
        if not turn.weight:
            tally.add(reasons.UNWEIGHTED_TURN, row.origin)
        elif turn.is_empty and not splits:
            tally.add(reasons.EMPTY_TURN, row.origin)
    if not (splits or getattr(layout, "joins_turns", False)):
        for _ in range(len(trained_places(row)) - sum(tokens.turns for _, tokens in laid_out)):
            tally.add(reasons.UNSCORED_TURN, row.origin)
