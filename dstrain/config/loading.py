"""Load a validated `Config` from a YAML file, a recipe or a mapping, with command-line overrides."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from dstrain import recipes
from dstrain.config.schema import ALTERNATIVES, Config
from dstrain.errors import UserError, did_you_mean, explaining_os_error, similar_path

ConfigSource = str | Path | Mapping[str, Any] | Config


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Read a config, apply `section.key=value` overrides, and validate the result.

    Args:
        source: The path of a YAML file, a bundled recipe's name, a mapping of sections, or a `Config`.
        overrides: Assignments whose values are YAML. Setting one key of a pair of alternatives, such as
            `train.steps`, clears the other (`train.epochs`).

    Example:
        >>> load_config("quickstart", ["train.lr=1e-4"]).train.lr
        0.0001
    """
    if isinstance(source, Config):
        values = source.model_dump(mode="json")
    elif isinstance(source, Mapping):
        values = _plain(source)
    elif Path(source).is_file():
        values = read_yaml(Path(source))
    elif str(source) in recipes.names():
        values = _parse_mapping(recipes.text(str(source)), f"The recipe {source}")
    else:
        hint = similar_path(source) or f" {did_you_mean(str(source), recipes.names())}"
        raise UserError(f"'{source}' is neither a config file nor a bundled recipe.{hint}")
    for key, value in parse_assignments(overrides).items():
        _override(values, key, value)
    # A section whose keys are all commented out is as good as absent.
    return Config.parse({key: value for key, value in values.items() if value is not None})


def dump_config(config: Config) -> str:
    """Return the config as YAML, with every default spelt out."""
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML file that must hold a mapping. Any problem, a repeated key too, is a `UserError`."""
    with explaining_os_error(f"Cannot read {path}", UserError):
        content = path.read_bytes()  # as bytes, so that YAML honours a byte-order mark
    return _parse_mapping(content, str(path))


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
        values[key] = _parse(value, f"The value of {key}")
    return values


def _plain(value: Any) -> Any:
    """Return a deep copy in dicts and lists, with paths as text."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    return str(value) if isinstance(value, Path) else copy.copy(value)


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


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, where PyYAML would silently keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse(content: str | bytes, name: str) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Indent with spaces, not tabs." * (r"'\t'" in str(error.problem))
        raise UserError(f"{name} is not valid YAML{line}: {error.problem}.{advice}") from None
    except yaml.YAMLError:
        raise UserError(f"{name} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def _parse_mapping(content: str | bytes, name: str) -> dict[str, Any]:
    values = _parse(content, name)
    if not isinstance(values, dict):
        raise UserError(f"{name} must hold settings as `key: value` lines.")
    return values
