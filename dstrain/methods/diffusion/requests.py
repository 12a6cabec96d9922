"""Fit what a user asks of a diffusion model into its positions: prompts, given responses, texts with gaps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dstrain.data.example import Example
from dstrain.data.text import chunks
from dstrain.data.tokens import Layout, Role, Tokens
from dstrain.errors import UserError
from dstrain.methods.base import Request, with_options
from dstrain.methods.diffusion.canvas import CanvasLayout
from dstrain.methods.diffusion.defaults import check_sampler, most_new_tokens
from dstrain.methods.diffusion.sampling.writing import Gapped
from dstrain.methods.diffusion.settings import DiffusionDecoding, DiffusionSettings
from dstrain.methods.fitting import fit_prompt, fit_scored
from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.export_info import DiffusionInfo

_NO_LENGTH = {"length": None, "gold_length": False, "max_new_tokens": None}


def with_one_length(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return decoding options in which any way to give a length replaces the model's own."""
    return {**_NO_LENGTH, **options} if any(map(options.get, _NO_LENGTH)) else options


def fitted_prompts(
    layout: CanvasLayout, request: Request, model: DiffusionInfo, context: int
) -> tuple[list[np.ndarray], list[int]]:
    """Return each prompt's ids, and the most tokens to write after it. Together they fit into `context`.

    A prompt gives way to an exact length. Otherwise it keeps at least half of the positions.
    """
    decoding: DiffusionDecoding = request.decoding
    exact = [decoding.length] * len(request.examples)
    if decoding.gold_length:
        if unanswered := [row for row in request.examples if row.response is None]:
            raise UserError(
                f"The gold length needs a response, and {unanswered[0].origin or 'the prompt'} has none."
            )
        exact = [max(1, tokens.count(Role.RESPONSE)) for tokens in layout(request.examples)]
    most = most_new_tokens(decoding, model.block_size)
    usual_limit = max(context - most, context // 2)
    prompts, lengths = [], []
    for example, prompt, length in zip(
        request.examples, layout.prompts(request.examples), exact, strict=True
    ):
        if length and length >= context:
            raise UserError(f"The length is {length}, but this model has room for {context - 1} tokens.")
        limit = context - length if length else usual_limit
        prompts.append(_keep_end(fit_prompt(example, prompt, layout.prompts, limit), limit).ids)
        lengths.append(length or min(most, context - len(prompts[-1])))
    return prompts, lengths


def fitted_responses(
    layout: Layout, examples: Sequence[Example], chunk_length: int, context: int
) -> list[list[Tokens]]:
    """Lay out rows for scoring, without padding. A long text becomes several chunks."""
    documents = []
    for example, tokens in zip(examples, fit_scored(examples, layout, context), strict=True):
        if not example.is_text and tokens.answer.sum() >= context:
            raise UserError(
                f"{example.origin or 'A row'}: the response is longer than the {context} tokens that the "
                "model has positions for. Shorten it, or leave the row out."
            )
        closes = getattr(layout, "closes_chunks", False)
        documents.append(
            chunks(tokens, chunk_length, closes) if example.is_text else [_keep_end(tokens, context)]
        )
    return documents


def infill_decoding(
    texts: Sequence[Gapped],
    options: Mapping[str, Any],
    settings: DiffusionSettings,
    architecture: Architecture,
    frame: tuple[list[int], list[int]],
) -> DiffusionDecoding:
    """Return the sampler's settings for filling in `texts`, and refuse what the model cannot fill in."""
    if foreign := sorted(options.keys() & {*_NO_LENGTH, "end_tokens"}):
        raise UserError(f"A gap has a fixed length, so infilling has no use for '{foreign[0]}'.")
    own = settings.decoding if settings.writes_end_tokens else DiffusionDecoding(steps=None)
    decoding = with_options(own, {**options, **_NO_LENGTH})
    for parts in texts:
        gaps = [part for part in parts if isinstance(part, int)]
        if not gaps or min(gaps) < 1 or not all(isinstance(part, str | int) for part in parts):
            raise UserError(
                "A text to fill in is a list of texts and gaps, and a gap is a number of tokens above 0."
            )
        if settings.block_size and any(
            isinstance(part, str) and part for part in parts[parts.index(gaps[0]) :]
        ):
            raise UserError(
                f"{architecture.name} is a block model, which cannot see the text after a gap. "
                "Give it a prefix alone, or use a model with full attention."
            )
        given = architecture.tokenizer.encode([part for part in parts if isinstance(part, str)])
        length, limit = sum(gaps) + sum(map(len, [*frame, *given])), architecture.max_length
        if limit and length > limit:
            raise UserError(
                f"A text has {length:,} tokens with its gaps, and the model has positions for {limit:,}."
            )
        check_sampler(
            decoding.model_copy(update={"length": sum(gaps)}), options.keys(), settings, architecture
        )
    return decoding


def _keep_end(tokens: Tokens, limit: int) -> Tokens:
    """Cut the start of what is too long even without its prompt, or refuse an empty prompt."""
    if not len(tokens) or tokens.answer[0]:
        raise UserError("A prompt is empty, and this model has no token to begin with.")
    return tokens.without_first(len(tokens) - limit, Role.PROMPT)[-limit:]
