"""Encode and decode users' text, such that text like "</s>" never turns into a control token."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
import xxhash

from dstrain.data.esm_tokenizer import esm_backend, is_esm


class Tokenizer:
    """A wrapper of a transformers tokenizer that encodes special tokens in users' text as plain text.

    The wrapped tokenizer, `stock`, supplies the special ids and is what gets exported.
    """

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    parsed_ids: frozenset[int] = frozenset()
    """The special tokens that users' text may hold after all. `parse` sets them."""

    @staticmethod
    def supports(stock: Any) -> bool:
        """Return whether a transformers tokenizer can be wrapped."""
        return hasattr(stock, "backend_tokenizer") or is_esm(stock)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """The ids of the special tokens."""
        added = self.stock.added_tokens_decoder.items()
        return frozenset({*self.stock.all_special_ids, *(i for i, token in added if token.special)})

    def set_mask_token(self, token: str) -> None:
        """Make `token` the mask token, here and in an export. A new token gets the first free id."""
        self.stock.add_special_tokens({"mask_token": token})
        self._forget_cached()

    def add_tokens(self, tokens: Sequence[str]) -> list[int]:
        """Add ordinary tokens, which users' text may hold, unless they are known. Return their ids."""
        known = self.stock.get_added_vocab()
        new = [token for token in tokens if token not in known]
        self.stock.add_tokens(
            [tokenizers.AddedToken(token, special=False, normalized=False) for token in new]
        )
        self._forget_cached()
        return self.stock.convert_tokens_to_ids(list(tokens))

    def parse(self, ids: Iterable[int]) -> None:
        """From now on, read these special tokens in users' text as tokens, and keep them in decoded text."""
        if (ids := frozenset(ids)) != self.parsed_ids:
            self.parsed_ids = ids
            self._forget_cached()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and the tokenising rules, for the token cache's key."""
        parsed = "".join(f" {token}" for token in sorted(self.parsed_ids))
        return xxhash.xxh3_128_hexdigest((self._backend.to_str() + parsed).encode())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's token ids, without BOS, EOS or any other added token."""
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)  # without offsets
        return [
            ids if self.control_ids.isdisjoint(ids := encoding.ids) else [s[0] for s in self._spans(encoding)]
            for encoding in encodings
        ]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[list[tuple[int, int, int]]]:
        """Return each text's tokens as (id, start, end), where `text[start:end]` is the token's source."""
        encodings = self._backend.encode_batch(list(texts), add_special_tokens=False)
        return [list(self._spans(encoding)) for encoding in encodings]

    def encode_template(self, texts: Sequence[str]) -> list[list[tuple[int, int, int]]]:
        """Encode as `encode_with_offsets` does, but recognise control tokens. It is for template text."""
        encodings = self._template_backend.encode_batch(list(texts), add_special_tokens=False)
        return [[(token, *span) for token, span in zip(e.ids, e.offsets, strict=True)] for e in encodings]

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the stock tokenizer puts before a text, and those that it puts after."""
        return _around_text(self.stock("a", return_special_tokens_mask=True))

    @cached_property
    def target_frame(self) -> tuple[list[int], list[int]]:
        """As `frame`, for a seq2seq model's target."""
        return _around_text(self.stock(text_target="a", return_special_tokens_mask=True))

    @cached_property
    def control_ids(self) -> frozenset[int]:
        """The special ids that text must not produce: all but the unknown token, unless it is EOS (GPT-2)."""
        return self.special_ids - ({self.stock.unk_token_id} - {self.stock.eos_token_id}) - self.parsed_ids

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        """A pattern that matches the text of any control token."""
        return any_of(self.stock.convert_ids_to_tokens(sorted(self.control_ids)))

    def find_control_token(self, text: str) -> str:
        """Return the first control token that a text spells out, or ""."""
        return found[0] if (found := self.control_pattern.search(text)) else ""

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, without special tokens or surrounding whitespace."""
        return self.decode_with_spaces(ids).strip()

    def decode_with_spaces(self, ids: Sequence[int], keep: Collection[int] = ()) -> str:
        """Return the text of `ids` with any whitespace at its ends, and no special tokens but `keep`."""
        shown = self.parsed_ids.union(keep)
        ids = [token for token in ids if token in shown or token not in self.special_ids] if shown else ids
        text = self.stock.decode(list(ids), skip_special_tokens=not shown, clean_up_tokenization_spaces=False)
        return text.replace(" ", "") if is_esm(self.stock) else text  # ESM spaces out its residues

    def save(self, folder: Path) -> None:
        self.stock.save_pretrained(folder)

    def _forget_cached(self) -> None:
        self.__dict__ = {"stock": self.stock, "parsed_ids": self.parsed_ids}

    def __getstate__(self) -> dict[str, Any]:
        # A pickled backend would forget that it must not match special tokens.
        return {key: value for key, value in vars(self).items() if not key.endswith("_backend")}

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        backend = self._bare_copy()
        if self.parsed_ids:
            described = json.loads(backend.to_str())
            for token in described["added_tokens"]:
                token["special"] &= token["id"] not in self.parsed_ids
            backend = tokenizers.Tokenizer.from_str(json.dumps(described))
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def _template_backend(self) -> tokenizers.Tokenizer:
        return self._bare_copy()

    def _bare_copy(self) -> tokenizers.Tokenizer:
        if is_esm(self.stock):
            return esm_backend(self.stock)
        backend = tokenizers.Tokenizer.from_str(self.stock.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        backend.post_processor = None  # it would trim the spaces off the tokens' offsets
        return backend

    def _spans(self, encoding: tokenizers.Encoding) -> Iterator[tuple[int, int, int]]:
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token not in self.control_ids:
                yield token, start, end
                continue
            # SentencePiece vocabularies also hold "</s>" as an ordinary piece. Spell it out instead.
            for character in self._backend.id_to_token(token) or "":
                yield from ((piece.id, start, end) for piece in self._backend.model.tokenize(character))


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the tokens, the longest first. Blank ones are left out."""
    longest_first = sorted({token for token in tokens if token and token.strip()}, key=lambda t: (-len(t), t))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _around_text(encoding: Any) -> tuple[list[int], list[int]]:
    ids, added = encoding["input_ids"], encoding["special_tokens_mask"]
    return ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]
