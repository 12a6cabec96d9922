"""Counts of the rows that were skipped, dropped or cut, and of the examples that splitting added."""

from pydantic import BaseModel

ADDED_TURN = "added: an earlier assistant turn of a conversation is trained too"
ADDED_CHUNK = "added: a text is cut into chunks, at max_length"

_SAMPLES = 3


def short_origin(origin: str) -> str:
    """Drop the folder from a row's location, so that it holds for all copies that share a cache entry.

    Example:
        >>> short_origin("corpus/train.jsonl, line 7")
        'train.jsonl, line 7'
    """
    return origin.rpartition("/")[2]


class Tally(BaseModel):
    """The number of rows that were skipped, dropped or truncated, by reason, with the first few of each."""

    counts: dict[str, int] = {}
    samples: dict[str, list[str]] = {}
    """For each reason, the locations of its first few rows."""

    def add(self, reason: str, origin: str, detail: str = "") -> None:
        """Count the row at `origin` under `reason`. A sample of it also shows `detail`."""
        self.counts[reason] = self.counts.get(reason, 0) + 1
        if len(samples := self.samples.setdefault(reason, [])) < _SAMPLES:
            samples.append(short_origin(origin) + (f": {detail}" if detail else ""))

    def absorb(self, other: "Tally") -> None:
        """Add another tally's counts and samples to this one."""
        for reason, count in other.counts.items():
            self.counts[reason] = self.counts.get(reason, 0) + count
            self.samples[reason] = [*self.samples.get(reason, []), *other.samples.get(reason, [])][:_SAMPLES]
