"""Fit a row into what a model reads at inference: drop whole shots, and then cut as `keep_task` does.

Each cut is reported to the row's `Example.on_cut`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from dstrain.data.example import Example
from dstrain.data.instructions import shortened
from dstrain.data.keep_task import keep_task
from dstrain.data.tokens import Role, Tokens
from dstrain.data.truncated import Truncated

LayOut = Callable[[Sequence[Example]], list[Tokens]]


def report_cut(example: Example, part: str) -> None:
    """Tell whoever asks the model that the row lost some of its `shots`, its `prompt` or its `response`."""
    if example.on_cut:
        example.on_cut(part)


def without_a_shot(example: Example) -> Example:
    """Return the example without its last exemplar or, if it has none, without its first shot."""
    if example.shorter_prompts:
        return replace(
            example, prompt=example.shorter_prompts[0], shorter_prompts=example.shorter_prompts[1:]
        )
    start = next(place for place, turn in enumerate(example.history) if turn.role != "system")
    history = example.history[:start] + example.history[start + example.shots[0] :]
    return replace(example, history=history, shots=example.shots[1:])


def fit_prompt(example: Example, tokens: Tokens, lay_out: LayOut, limit: int) -> Tokens:
    """Return the tokens that `lay_out` gave an example, within `limit`.

    If the template's text and the response leave no room for any prompt, the result is still too long.
    """
    if len(tokens) <= limit or example.is_text:
        return tokens
    if example.shorter_prompts:
        report_cut(example, "shots")
        [example] = shortened([example], lay_out, limit)
        [tokens] = lay_out([example])
    fitted = keep_task(example, Truncated(tokens), lambda shorter: Truncated(lay_out([shorter])[0]), limit)
    if fitted is None:
        for part in ["shots"] * bool(example.shots) + ["prompt"]:
            report_cut(example, part)
        return tokens
    for cut in fitted.cuts:
        if cut.part == "turns" and example.shots:
            report_cut(example, "shots")
        if cut.part != "turns" or cut.size > sum(example.shots):
            report_cut(example, "prompt")
    return fitted.tokens


def fit_source(example: Example, tokens: Tokens, lay_out: LayOut, limit: int) -> Tokens:
    """As `fit_prompt`, where `limit` is for the tokens before the response alone."""
    fitted = fit_prompt(example, tokens, lay_out, limit + int(tokens.answer.sum()))
    return fitted.without_first(int((~fitted.answer).sum()) - limit, Role.PROMPT)


def fit_scored(examples: Sequence[Example], lay_out: LayOut, limit: int) -> list[Tokens]:
    """Lay out rows with their responses, within `limit` as far as `fit_prompt` can.

    All the choices of a row get the prompt that fits beside the longest. With more shots or more context
    than another, a short choice would have an advantage.
    """
    longest: dict[Example, int] = {}
    fitted = []
    for example, tokens in zip(examples, lay_out(examples), strict=True):
        spare = 0
        # No text has many more tokens than bytes, so most rows need not lay out their other choices.
        most = max((len(choice.encode()) + 1 for choice in example.choices), default=0)
        if len(tokens) + most > limit and example.response in example.choices:
            if (row := replace(example, response=None)) not in longest:
                longest[row] = max(map(len, lay_out([replace(row, response=own) for own in row.choices])))
            spare = longest[row] - len(tokens)
        shared = fit_prompt(example, tokens, lay_out, limit - spare)
        is_too_long = spare and len(shared) > limit  # the longest choice has left no room for any prompt
        fitted.append(fit_prompt(example, tokens, lay_out, limit) if is_too_long else shared)
    return fitted
