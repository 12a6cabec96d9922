"""Refuse what a layout has no form for, and name what it reads otherwise than a user may expect."""

from collections.abc import Iterable

from dstrain.config.data import setting
from dstrain.data.example import Example
from dstrain.data.tally import SPELLED_OUT, UNUSED_KWARGS
from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Layout
from dstrain.errors import UserError

REASONING_ADVICE = (
    f"To train it between <think> tags, set {setting('reasoning', 'inline')}. "
    "To leave it out, set that to drop."
)


class UnfitRow(UserError):
    """A row that a layout cannot turn into the right tokens. `skip_bad_rows` skips it."""

    def at(self, origin: str) -> "UnfitRow":
        """Return the error with the row's location before its message."""
        return UnfitRow(f"{origin}: {self}") if origin else self


def check_no_tools(examples: Iterable[Example]) -> None:
    """Raise `UnfitRow` at the first example with tools, for a layout without a chat template."""
    for example in examples:
        if example.uses_tools:
            raise UnfitRow(
                "the row has tools or tool calls, which only a chat template can write. "
                "Use sft or diffusion on a causal model."
            ).at(example.origin)


def check_trainable(layout: Layout, example: Example) -> None:
    """Raise `UnfitRow` if training would lose an example's tools or reasoning, for lack of a template."""
    if getattr(layout, "takes_tools_and_reasoning", False):
        return
    check_no_tools([example])
    if any(turn.reasoning and turn.weight for turn in example.messages):
        raise UnfitRow(
            f"the row has reasoning, which this method and model have no place for. {REASONING_ADVICE}"
        ).at(example.origin)


def plain_notes(tokenizer: Tokenizer, example: Example) -> dict[str, str]:
    """Return the `Layout.notes` of a layout without a chat template."""
    spelled = tokenizer.find_control_token(f"{example.full_prompt}\n{example.response}")
    notes = {SPELLED_OUT: spelled, UNUSED_KWARGS: example.template_kwargs}
    return {reason: detail for reason, detail in notes.items() if detail}
