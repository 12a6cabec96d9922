"""Cut text into words in any script, those without spaces included."""

import unicodedata
from collections.abc import Iterable

import regex

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(
    rf"(?={_UNSPACED})[\p{{L}}\p{{N}}]\p{{M}}*|(?:(?!{_UNSPACED})[\p{{L}}\p{{N}}]\p{{M}}*)+"
)
_ENGLISH_SHARE = 0.95
"""The least share of ASCII in text that counts as English, which may hold the odd accent or Greek letter."""


def words(text: str) -> list[str]:
    """Split text into lower-case words without punctuation. In unspaced scripts each character is a word.

    Example:
        >>> words("Grüße, 世界!")
        ['grüße', '世', '界']
    """
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower())


def is_english_script(texts: Iterable[str]) -> bool:
    """Return whether nearly all the letters and digits in the texts are ASCII."""
    return _share(r"\p{ASCII}", texts, if_none=1.0) >= _ENGLISH_SHARE


def bleu_tokenizer(references: list[str]) -> str:
    """Name the sacreBLEU tokenizer that suits the references' script. Its default, 13a, needs spaces.

    Example:
        >>> bleu_tokenizer(["Good day"]), bleu_tokenizer(["你好"]), bleu_tokenizer(["こんにちは"])
        ('13a', 'zh', 'char')
    """
    if _share(r"\p{Han}", references) > 0.5 and not _share(r"\p{Hiragana}", references):
        return "zh"
    return "char" if _share(_UNSPACED, references) > 0.5 else "13a"


def _share(pattern: str, texts: Iterable[str], if_none: float = 0.0) -> float:
    """Return the share of the texts' letters and digits that match `pattern`."""
    characters = "".join(filter(str.isalnum, "".join(texts)))
    return len(regex.findall(pattern, characters)) / len(characters) if characters else if_none
