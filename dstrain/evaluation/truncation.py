"""Count the rows that were too long for a model, and warn of them."""

import logging
from collections.abc import Collection, Sequence

from dstrain.data.example import Example

log = logging.getLogger(__name__)

_LOSSES = {
    "shots": "lost shots",
    "prompt": "had the prompt cut",
    "response": "had a response or a choice cut",
}


def count_truncated(parts: Sequence[Collection[str]]) -> dict[str, int]:
    """Count the `rows` that lost anything, and those that lost each part. It is empty if none did.

    Example:
        >>> count_truncated([(), ("shots",), ("prompt", "shots")])
        {'rows': 2, 'shots': 2, 'prompt': 1}
    """
    counts = {"rows": sum(map(bool, parts))} | {part: sum(part in own for own in parts) for part in _LOSSES}
    return {name: count for name, count in counts.items() if count}


def warn_of_truncation(parts: Sequence[Collection[str]], examples: Sequence[Example]) -> None:
    """Warn with the counts and the first row, given the parts that each example lost."""
    if not (counts := count_truncated(parts)):
        return
    first = next(place for place, own in enumerate(parts) if own)
    losses = ", ".join(f"{counts[part]:,} {loss}" for part, loss in _LOSSES.items() if part in counts)
    log.warning(
        f"{counts['rows']:,} of {len(parts):,} row{'s' * (len(parts) != 1)} did not fit into what the model "
        f"reads: {losses}. The first is {examples[first].origin or f'prompt {first + 1}'}."
    )
