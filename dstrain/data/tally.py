"""Counts of the rows that were skipped, dropped or cut, and of the examples that splitting added."""

from pydantic import BaseModel

ADDED_TURN = "added: an earlier assistant turn of a conversation is trained too"
ADDED_CHUNK = "added: a text is cut into chunks, at max_length"
ADDED_PART = "added: the earlier turns of a long conversation are an example of their own, at max_length"
UNWEIGHTED_TURN = "context only: an assistant turn has the weight 0"
EMPTY_TURN = "context only: an assistant turn is empty"
UNSCORED_TURN = "context only: the method's layout does not score an earlier assistant turn"
REJECTED = "left out: the row's label rejects its response"
NO_WEIGHT = "left out: no assistant turn has a weight"
UNANSWERED = "shortened: no assistant turn follows the conversation's last turn"
DROPPED_REASONING = "without reasoning, as data.reasoning says"
UNFIT = "skipped: the method or the chat template cannot lay the row out"
SPELLED_OUT = "with a special token that stays text (method.special_tokens=all reads it as a token)"
UNUSED_KWARGS = "with a chat_template_kwargs variable that no template reads"
ADDED_TOOL_FORMAT = "with tools in the <tool_call> format, which is added to the chat template as it has none"

WARNED = (UNFIT, SPELLED_OUT, UNUSED_KWARGS, ADDED_TOOL_FORMAT, UNSCORED_TURN)
"""The reasons that get a warning as well as a count."""
CORRECTED = {
    ADDED_TURN: "earlier assistant turns were left out, or scored in another context than their own",
    UNWEIGHTED_TURN: "turns with the weight 0 were trained",
    NO_WEIGHT: "turns with the weight 0 were trained",
    REJECTED: "rows whose label rejects their response were trained",
    ADDED_TOOL_FORMAT: "tools were left out of the prompts",
}
"""For a reason that is counted now, what release 0.1 did wrong with such rows."""

SAMPLES = 3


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

    @property
    def summary(self) -> str:
        """All the counts with their reasons, in one line."""
        return "; ".join(f"{count:,} {reason}" for reason, count in self.counts.items())

    def add(self, reason: str, origin: str, detail: str = "") -> None:
        """Count the row at `origin` under `reason`. A sample of it also shows `detail`."""
        self.counts[reason] = self.counts.get(reason, 0) + 1
        if len(samples := self.samples.setdefault(reason, [])) < SAMPLES:
            samples.append(short_origin(origin) + (f": {detail}" if detail else ""))

    def absorb(self, other: "Tally") -> None:
        """Add another tally's counts and samples to this one."""
        for reason, count in other.counts.items():
            self.counts[reason] = self.counts.get(reason, 0) + count
            self.samples[reason] = [*self.samples.get(reason, []), *other.samples.get(reason, [])][:SAMPLES]
