"""A `tokenizers` backend for ESM's protein tokenizer, which transformers has only in Python."""

from typing import Any

import tokenizers


def is_esm(stock: Any) -> bool:
    """Return whether a transformers tokenizer is ESM's."""
    return type(stock).__name__ == "EsmTokenizer"


def esm_backend(stock: Any) -> tokenizers.Tokenizer:
    """Build a backend that gives the ids of `stock`.

    A token matches anywhere, with or without spaces around it. Each run of other characters is one unknown
    token.
    """
    vocabulary, special = stock.get_vocab(), stock.all_special_tokens
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, stock.unk_token))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    backend.add_tokens([token for token in vocabulary if token not in special])
    return backend
