"""Tokens that a model's files have no embedding for: those that a user adds, and a tokenizer's surplus."""

from collections.abc import Sequence

import numpy as np

from dstrain.errors import UserError
from dstrain.models.hf.architecture import Architecture


def add_tokens(architecture: Architecture, tokens: Sequence[str]) -> None:
    """Add `model.add_tokens` to the tokenizer. Each takes a spare row of the embedding, or else a new one.

    A token that the tokenizer has keeps its id, and gets a row if it lacks one.
    """
    if not tokens:
        return
    architecture.added_ids[:] = architecture.tokenizer.add_tokens(tokens)
    architecture.enlarge("vocab_size", max(architecture.added_ids) + 1)


def has_surplus_tokens(architecture: Architecture) -> bool:
    """Whether the tokenizer has tokens that the model has no embedding for."""
    return len(architecture.tokenizer.stock) > architecture.config.vocab_size


def refuse_surplus_tokens(architecture: Architecture, ids: np.ndarray, where: str) -> None:
    """Refuse `ids` if the model has no embedding for one. `where` names their text, as in `The data`."""
    if len(surplus := ids[ids >= architecture.config.vocab_size]):
        token = architecture.tokenizer.stock.convert_ids_to_tokens(int(surplus[0]))
        raise UserError(
            f"{where} has the token {token!r}, which the tokenizer of {architecture.name} knows, but the "
            "model has no embedding for. Take it out of the text, or train an embedding for it by listing it "
            "in model.add_tokens."
        )
