"""Spell the values of settings briefly, but so that different values stay different."""

import json
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

from dstrain.config.data import SOURCE_KEYS

_PATH_KEYS = ("model.name", "experts.embedder", "deepspeed", *SOURCE_KEYS)
_LONGEST = 40


def short_values(key: str, values: Sequence[Any]) -> list[str]:
    """Return a short text for each of the values that the setting `key` has in some runs.

    Example:
        >>> short_values("data.train", ["/data/v1/train.csv", "/data/v2/train.csv", "/data/more.csv"])
        ['v1/train.csv', 'v2/train.csv', 'more.csv']
    """
    distinct = list({canonical(value): value for value in values}.values())
    texts = _short_sources(distinct) if key in _PATH_KEYS else list(map(spelled, distinct))
    texts = [text if len(text) <= _LONGEST else f"{text[:19]}…{text[-20:]}" for text in texts]
    numbered = {
        canonical(value): text if texts.count(text) == 1 else f"{text} #{texts[:place].count(text) + 1}"
        for place, (value, text) in enumerate(zip(distinct, texts, strict=True))
    }
    return [numbered[canonical(value)] for value in values]


def canonical(value: Any) -> str:
    """Return a text that is the same for equal JSON values."""
    return json.dumps(value, sort_keys=True)


def spelled(value: Any) -> str:
    """Return a value as an override would give it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def listed(names: Sequence[str], most: int = 6) -> str:
    """Join names for a sentence, and count those after the first `most`."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _short_sources(values: Sequence[Any]) -> list[str]:
    """Shorten paths and lists of sources. Several sources that all the lists have become an ellipsis."""
    lists = [value if isinstance(value, list) else [value] for value in values]
    sources = [[each if isinstance(each, dict) else {"path": spelled(each)} for each in own] for own in lists]
    tail = _tails({source["path"] for own in sources for source in own})
    shared = [source for source in sources[0] if all(source in own for own in sources)]
    shared = shared if len(shared) > 1 and len(values) > 1 else []

    def name(source: dict[str, Any]) -> str:
        twins = [other for own in sources for other in own if other["path"] == source["path"]]
        differing = [key for key, value in source.items() if any(twin.get(key) != value for twin in twins)]
        options = ", ".join(f"{key}={spelled(source[key])}" for key in differing)
        return tail(source["path"]) + (f" ({options})" if options else "")

    return [" + ".join(["…"] * bool(shared) + [name(s) for s in own if s not in shared]) for own in sources]


def _tails(paths: set[str]) -> Callable[[str], str]:
    """Return a function that gives the fewest last parts of a path that no other of `paths` ends in."""

    def tail(path: str) -> str:
        parts, others = PurePath(path).parts, [PurePath(other).parts for other in paths - {path}]
        unique = (n for n in range(1, len(parts)) if all(other[-n:] != parts[-n:] for other in others))
        return str(PurePath(*parts[-next(unique, len(parts)) :]))

    return tail
