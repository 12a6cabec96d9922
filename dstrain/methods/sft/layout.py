"""The token layouts of `sft`: examples as tokens with roles, for training and for generation."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from dstrain.data.checks import UnfitRow, check_no_tools, plain_notes
from dstrain.data.example import Example
from dstrain.data.text import check_text
from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Role, Tokens
from dstrain.methods.sft.chat import Chat
from dstrain.methods.templating.encoding import ScriptEncoder, Span, with_roles
from dstrain.methods.templating.script import Script


@dataclass(frozen=True)
class CausalLayout:
    """Tokenises a response after the prompt that its chat template gives. It adds no token, so no second BOS.

    The assistant turns before it are scored too, as far back as that prompt holds each with the very tokens
    that a model would read and write for it. Plain text gets no template: only a start token, from which its
    first token is predicted, and EOS.
    """

    chat: Chat

    takes_text: ClassVar[bool] = True
    takes_tools_and_reasoning: ClassVar[bool] = True

    @property
    def joins_turns(self) -> bool:
        """A subclass with its own `__call__` may have left an earlier turn unscored on purpose."""
        return type(self).__call__ is CausalLayout.__call__

    @property
    def tokenizer(self) -> Tokenizer:
        return self.chat.tokenizer

    @property
    def stop_id(self) -> int:
        return self.chat.stop_id

    @property
    def fingerprint(self) -> str:
        special = sorted(self.tokenizer.stock.special_tokens_map.items())
        return f"sft {self.tokenizer.fingerprint} {special} {self.tokenizer.frame} {self.chat.template}"

    @property
    def corrections(self) -> list[str]:
        """What release 0.1 got wrong under this template."""
        return self.chat.corrections

    def __call__(self, examples: Sequence[Example]) -> list[Tokens]:
        check_text(self, examples)
        texts = iter(self._texts([example for example in examples if example.is_text]))
        chats = iter(self._chats([example for example in examples if not example.is_text]))
        return [next(texts if example.is_text else chats) for example in examples]

    def prompts(self, examples: Sequence[Example]) -> list[Tokens]:
        """Tokenise each example up to where its response begins, for generation."""
        scripts = [self._script(example, answered=False) for example in examples if not example.is_text]
        asked = map(with_roles, self._encoder.prompts(scripts), [script.roles for script in scripts])
        return [
            Tokens.join((self._text_start, Role.FRAME)) if example.is_text else next(asked)
            for example in examples
        ]

    def notes(self, example: Example) -> dict[str, str]:
        """Return what a user should know about a row's tokens."""
        return plain_notes(self.tokenizer, example) if example.is_text else self.chat.notes(example)

    @property
    def _encoder(self) -> ScriptEncoder:
        return ScriptEncoder(self.tokenizer)

    @property
    def _text_start(self) -> list[int]:
        bos = self.tokenizer.stock.bos_token_id
        return self.tokenizer.frame[0] or [self._text_end if bos is None else bos]

    @property
    def _text_end(self) -> int:
        eos = self.tokenizer.stock.eos_token_id
        return self.stop_id if eos is None else eos

    def _texts(self, examples: Sequence[Example]) -> list[Tokens]:
        return [
            Tokens.join((self._text_start, Role.FRAME), (text, Role.RESPONSE), ([self._text_end], Role.END))
            for text in self.tokenizer.encode([example.response or "" for example in examples])
        ]

    def _chats(self, examples: Sequence[Example]) -> list[Tokens]:
        scripts = [self._script(example, answered=True) for example in examples]
        encoded = self._encoder.answered(scripts, [script.reply_start for script in scripts])
        return list(map(self._scoring_turns, examples, scripts, encoded))

    def _scoring_turns(self, example: Example, script: Script, spans: list[Span]) -> Tokens:
        """Give the tokens their roles. The assistant turns that are not scored here are `CONTEXT`."""
        if not (example.history or example.tool_turns):
            return with_roles(spans, script.roles)
        roles, limit = script.roles.copy(), script.reply_start
        earlier = roles[:limit]
        earlier[earlier == Role.RESPONSE], earlier[earlier == Role.END] = Role.CONTEXT, Role.FRAME
        context = example.context
        for place in reversed([place for place, turn in enumerate(context) if turn.is_trained]):
            own = self._earlier_script(example, place) if context[place].weight == example.weight else None
            if own is None or not self._begins_with(script, spans, own, limit):
                # Another example ends with this turn, and has the prompts before it.
                roles[(script.owners < place) & (roles == Role.PROMPT)] = Role.CONTEXT
                break
            limit = own.reply_start
            roles[limit : len(own.text)] = own.roles[limit:]
        return with_roles(spans, roles)

    def _earlier_script(self, example: Example, place: int) -> Script | None:
        try:
            return self.chat.script(example.context[: place + 1], **_given(example) | _continuing(self.chat))
        except UnfitRow:  # the turn's own example will say so
            return None

    def _begins_with(self, script: Script, spans: list[Span], own: Script, limit: int) -> bool:
        """Return whether a script begins with the text and the tokens of `own`, before `limit`."""
        if len(own.text) >= limit or not script.text.startswith(own.text):
            return False
        # Tokenising begins anew at a control token, so only the tokens from the last one on can differ.
        start = own.reply_start
        before = range(bisect_right(spans, start, key=lambda span: span[2]) - 1, 0, -1)
        first = next((index for index in before if self._encoder.is_control(spans[index], script)), 0)
        offset = spans[first][1] if first else 0
        [alone] = self._encoder.answered([own[offset:]], [start - offset])
        return [span[0] for span in alone] == [span[0] for span in spans[first : first + len(alone)]]

    def _script(self, example: Example, answered: bool) -> Script:
        try:
            if answered and not example.reply.is_empty:
                ending = _continuing(self.chat) if example.continues else {}
                return self.chat.script([*example.context, example.reply], **_given(example) | ending)
            prompt = self.chat.prompt(example.context, **_given(example))
        except UnfitRow as error:
            raise error.at(example.origin) from None
        # An empty response is the token that ends it, and no more.
        stop = self.tokenizer.stock.convert_ids_to_tokens(self.stop_id)
        return prompt + Script.of(stop, Role.END) if answered else prompt


def _given(example: Example) -> dict[str, Any]:
    """Return the arguments of `Chat` that the row has a value for. A subclass may take only messages."""
    arguments = {"tools": example.tools, "variables": example.template_kwargs}
    return {name: value for name, value in arguments.items() if value}


def _continuing(chat: Chat) -> dict[str, Any]:
    return {"continues": True} if chat.endings.next_role else {}


@dataclass(frozen=True)
class Seq2SeqLayout:
    """Lays out the source and then the target, each with the special tokens that the tokenizer gives it."""

    tokenizer: Tokenizer

    splits_turns: ClassVar[bool] = True

    @property
    def stop_id(self) -> int:
        eos = self.tokenizer.stock.eos_token_id
        return self.tokenizer.target_frame[1][0] if eos is None else eos

    @property
    def fingerprint(self) -> str:
        frames = self.tokenizer.frame, self.tokenizer.target_frame
        return f"sft seq2seq {self.tokenizer.fingerprint} {frames} {self.stop_id}"

    @property
    def corrections(self) -> list[str]:
        """What release 0.1 got wrong with this tokenizer."""
        is_framed = self.tokenizer.target_frame not in (([], [self.stop_id]), ([], []))
        return ["the target lacked the special tokens that its tokenizer puts around it"] * is_framed

    def __call__(self, examples: Sequence[Example]) -> list[Tokens]:
        check_text(self, examples)
        check_no_tools(examples)
        (before, after), (opening, closing) = self.tokenizer.frame, self.tokenizer.target_frame
        prompts = self.tokenizer.encode([example.full_prompt for example in examples])
        responses = self.tokenizer.encode([example.response or "" for example in examples])
        return [
            Tokens.join(
                (before, Role.FRAME),
                (prompt, Role.PROMPT),
                (after or [self.stop_id], Role.FRAME),
                (opening + response, Role.RESPONSE),
                (closing if self.stop_id in closing else [*closing, self.stop_id], Role.END),
            )
            for prompt, response in zip(prompts, responses, strict=True)
        ]

    def prompts(self, examples: Sequence[Example]) -> list[Tokens]:
        """Tokenise each example's source alone, for generation."""
        return [tokens[~tokens.answer] for tokens in self(examples)]

    def notes(self, example: Example) -> dict[str, str]:
        """Return what a user should know about a row's tokens."""
        return plain_notes(self.tokenizer, example)
