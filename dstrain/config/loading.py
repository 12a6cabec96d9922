"""Load a validated `Config` from a YAML file, a recipe or a mapping, with command-line overrides."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dstrain import recipes
from dstrain.config.data import SOURCE_KEYS
from dstrain.config.schema import ALTERNATIVES, Config
from dstrain.config.yaml_text import dump_yaml, parse_argument, parse_yaml, plain_copy, read_limited
from dstrain.errors import UserError, did_you_mean, similar_path

ConfigSource = str | Path | Mapping[str, Any] | Config
Overrides = Iterable[str] | Mapping[str, Any]
"""Assignments such as `"train.lr=1e-4"`, or a dict such as `{"train.lr": 1e-4}`."""


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Read a config, apply `section.key=value` overrides, and validate the result.

    Args:
        source: The path of a YAML file, a bundled recipe's name, a mapping of sections, or a `Config`.
        overrides: Assignments whose values are YAML, or a mapping of keys to values, in which a mapping
            changes only the keys that it has. Setting one key of a pair of alternatives, such as
            `train.steps`, clears the other (`train.epochs`).

    Example:
        >>> load_config("quickstart", ["train.lr=1e-4"]).train.lr
        0.0001
    """
    if isinstance(source, Config):
        values = source.model_dump(mode="json")
    elif isinstance(source, Mapping):
        values = plain_copy(source, "The config")
    elif Path(source).is_file():
        values = read_yaml(Path(source))
    elif str(source) in recipes.names():
        values = _parse_mapping(recipes.text(str(source)), f"The recipe {source}")
    else:
        hint = similar_path(source) or f" {did_you_mean(str(source), recipes.names())}"
        raise UserError(f"'{source}' is neither a config file nor a bundled recipe.{hint}")
    if isinstance(overrides, Mapping):
        changes = dict(dotted(plain_copy(overrides, "The dict of overrides")))
    else:
        changes = parse_assignments(overrides)
    for key, value in changes.items():
        _override(values, key, value)
    values = plain_copy(values, "With its overrides, the config")
    # A section whose keys are all commented out is as good as absent.
    return Config.parse({key: value for key, value in values.items() if value is not None})


def dump_config(config: Config) -> str:
    """Return the config as YAML, with every default spelt out."""
    return dump_yaml(config.model_dump(mode="json"))


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML file that must hold a mapping. Any problem, a repeated key too, is a `UserError`.

    Words such as `010` and `no` are still text here. `Settings.parse` gives them their setting's type.
    """
    return _parse_mapping(read_limited(path), str(path))  # as bytes, so that YAML honours a byte-order mark


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` words from a command line. The values are YAML.

    Example:
        >>> parse_assignments(["train.steps=10", "train.betas=[0.9, 0.99]"])
        {'train.steps': 10, 'train.betas': [0.9, 0.99]}
    """
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key and equals):
            raise UserError(f"'{assignment}' is not of the form key=value, such as train.lr=1e-4.")
        values[key] = parse_argument(value, f"The value of {key}")
    return values


def dotted(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting of nested sections with its dotted key."""
    for key, value in values.items():
        # A source is replaced whole: the settings of the old one are not meant for the new.
        if value and isinstance(value, dict) and prefix + key not in SOURCE_KEYS:
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _override(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = {}
        values = values[section]
        if not isinstance(values, dict):
            raise UserError(f"Cannot set {key}: '{section}' is {values!r}, and has no keys.")
    for pair in ALTERNATIVES:
        if sections == ["train"] and name in pair and value is not None:
            values.update(dict.fromkeys(pair))
    values[name] = value


def _parse_mapping(content: str | bytes, name: str) -> dict[str, Any]:
    values = parse_yaml(content, name)
    if not isinstance(values, dict):
        raise UserError(f"{name} must hold settings as `key: value` lines.")
    return values
