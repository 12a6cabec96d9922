"""Find the tokens with which a chat template ends an assistant's turn."""

import re
from dataclasses import dataclass
from functools import cached_property

from dstrain.data.tokenizer import any_of
from dstrain.errors import UserError
from dstrain.methods.templating import dialogue as probe
from dstrain.methods.templating.dialogue import ANSWERING, ASKED, ASKED_WITH_TOOLS
from dstrain.methods.templating.renderer import Renderer
from dstrain.methods.templating.script import common_start


@dataclass(frozen=True)
class Endings:
    """A template's closers. A closer is the text from the end of a reply through the token that stops it."""

    render: Renderer
    end_text: str | None = None
    """Plain text with which the template is known to end a turn. EOS follows it."""

    @cached_property
    def closer(self) -> str:
        """What the template writes after a conversation's last answer. Empty if that holds no token."""
        if self.end_text:
            space, text, _ = self._after_answer.partition(self.end_text)
            return space + text + self._eos
        tokens = list(self._added.finditer(self._after_answer))
        if not tokens:
            return ""
        # What ends only the whole conversation, as Phi-3's EOS does, is not the end of a turn.
        own = [token for token in tokens if self._between_turns.startswith(self._after_answer[: token.end()])]
        own = [token for token in own if token.start() <= self._next_header] or tokens[:1]
        stop = next((token for token in own if token[0] == self.render.stock.eos_token), own[-1])
        return self._after_answer[: stop.end()]

    @cached_property
    def next_role(self) -> str:
        """For a template without a `closer`, such as GLM's: the token that opens the user's next turn."""
        if self.closer:
            return ""
        opening = self._leading_token(self._between_turns)
        reasoned = self.render.attempt(ASKED.then(probe.with_reasoning(ANSWERING, probe.THOUGHT)))
        asked = self.render(ASKED, generation=True)
        return opening if reasoned.count(opening.strip()) <= asked.count(opening.strip()) else ""

    @cached_property
    def call_stop(self) -> str:
        """The token that ends a turn with calls, where the template has one of its own for that."""
        one, two = (
            self.render.attempt(ASKED_WITH_TOOLS.then(probe.calling(*names))).partition(probe.CALL)[2]
            for names in ([probe.CALL], [probe.CALL, probe.OTHER_CALL])
        )
        if not one or (self.closer and self.stop in one):
            return ""
        last = next((token[0] for token in self._added.finditer(one) if not one[token.end() :].strip()), "")
        if last and two.count(last) <= 1 and not self.render.tool_format.calls:  # else it closes each call
            return last
        returned = self.render.attempt(ASKED_WITH_TOOLS.then(probe.calling(probe.CALL), probe.RETURNING))
        following = self._leading_token(returned.partition(probe.CALL)[2].removeprefix(one)).strip()
        return following if following not in one else ""

    @cached_property
    def stop(self) -> str:
        """The token that ends a conversation's last answer: the template's own, or else EOS."""
        if self.end_text:
            return self._eos
        closer = self.closer or (not self.render.stock.eos_token and self.next_role)
        return self._added.findall(closer)[-1] if closer else self._eos

    @cached_property
    def stops(self) -> list[str]:
        """Every token that ends a turn, with `stop` first."""
        return list(dict.fromkeys(filter(None, [self.stop, self.next_role.strip(), self.call_stop])))

    def split(self, written: str, calls: bool, continues: bool) -> tuple[str, str]:
        """Split all that the template writes for a turn into the reply and its closer.

        Args:
            written: The text after the generation prompt.
            calls: Whether the turn calls a tool.
            continues: Whether the conversation goes on after it.
        """
        if self.end_text:
            return written.removesuffix(self._after_answer), self.closer
        own_stop = self.call_stop if calls else ""
        if own_stop and own_stop in written:
            return written[: written.rindex(own_stop)], own_stop
        if self.closer and self.stop in written:
            written = written[: written.rindex(self.stop) + len(self.stop)]
            closer = self.closer if written.endswith(self.closer) else self.stop
            return written.removesuffix(closer), closer
        if own_stop:
            return written, own_stop
        return written.removesuffix(
            self._after_answer
        ), self.next_role if continues and self.next_role else self.stop

    @cached_property
    def _added(self) -> re.Pattern[str]:
        return any_of(self.render.stock.get_added_vocab())

    @property
    def _eos(self) -> str:
        if self.render.stock.eos_token is None:
            raise UserError("The model's tokenizer has no eos_token, so a response could never end.")
        return self.render.stock.eos_token

    @cached_property
    def _after_answer(self) -> str:
        return self.render(ASKED.then(ANSWERING)).rpartition(probe.ANSWER)[2]

    @cached_property
    def _between_turns(self) -> str:
        text = self.render.attempt(ASKED.then(ANSWERING, probe.ASKING_AGAIN), generation=True)
        return text.partition(probe.ANSWER)[2].partition(probe.AGAIN)[0]

    @cached_property
    def _next_header(self) -> int:
        """Where, after the last answer, a template that always writes its generation prompt begins with it.

        The text that it also writes after a question may still begin with a closer.
        """
        asked = self.render(ASKED, generation=True)
        if asked != self.render.attempt(ASKED):
            return len(self._after_answer)
        tails = self._after_answer, asked.rpartition(probe.QUESTION)[2]
        shared = len(self._after_answer) - len(common_start(*(tail[::-1] for tail in tails)))
        starts = (token.start() for token in self._added.finditer(self._after_answer))
        return next((start for start in starts if start >= shared), len(self._after_answer))

    def _leading_token(self, text: str) -> str:
        """Return a text's start through an added token, if at most whitespace comes before that."""
        found = self._added.match(text, len(text) - len(text.lstrip()))
        return text[: found.end()] if found else ""
