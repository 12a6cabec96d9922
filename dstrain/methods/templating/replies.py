"""Read what a model wrote as a reply: without the template's own text around the reasoning and the answer."""

import re
from dataclasses import dataclass

from dstrain.data.message import END_THINK, split_thought, with_thought
from dstrain.methods.base import Generation
from dstrain.methods.templating.dialogue import ANSWER, THOUGHT


@dataclass(frozen=True)
class ReplyReader:
    """Knows the forms of a reply from what the template has a model write for probes."""

    plain: str
    """The reply that has the answer `ANSWER`, without its stop token."""
    reasoned: str
    """The same with the reasoning `THOUGHT`, or "" if the template has no place for that."""
    token_ids: frozenset[int]
    """The special tokens in those, and in a call. Decode them too, for `read` to find."""

    def read(self, written: str) -> Generation:
        """Return a reply's text. A thought comes first, between think tags, unless it is empty."""
        opening, _, closing = self.plain.partition(ANSWER)
        text = written.strip().removesuffix(closing.strip()).strip()
        if opening.strip() and (found := re.match(_loosely(opening), text)):
            return Generation(text[found.end() :])
        before, _, between = self.reasoned.partition(ANSWER)[0].partition(THOUGHT)
        if between.strip() and (
            found := re.match(f"{_loosely(before)}(.*?){_loosely(between)}", text, re.DOTALL)
        ):
            thought, answer = found[1].strip(), text[found.end() :]
            is_tagged = before.strip() and between.strip() == END_THINK
            return Generation(
                (text if is_tagged else with_thought(thought, answer)) if thought else answer, (), thought
            )
        thought, answer = split_thought(text)
        return Generation(text if thought or END_THINK not in self.plain else answer)


def _loosely(text: str) -> str:
    """Return a pattern for a text with any whitespace around its words and tags."""
    return r"\s*".join(["", *map(re.escape, text.replace("><", "> <").split()), ""])
