"""Tell rows in memory from the names and the settings of sources, in a config or an argument."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from dstrain.config.arguments import shown
from dstrain.config.data import SOURCE_KEYS, Source, as_source, source_with
from dstrain.config.loading import ConfigSource, Overrides, load_config
from dstrain.config.schema import Config
from dstrain.data.memory.files import AsRow, RowFiles, dict_row
from dstrain.data.memory.tables import Rows, is_collection, refuse_other_tables
from dstrain.errors import UserError, did_you_mean

Data = str | os.PathLike[str] | Source | Mapping[str, Any] | Rows
"""A file, a glob, a folder or a Hub name, rows in memory, or a `Source` or a dict of a source's settings."""

ROWS = "rows"
"""The key of a source that holds rows in memory, in place of `path`."""

_SETTINGS = {*Source.model_fields, ROWS}
_FOR_FILES = ("path", "responses", "split", "subset", "revision")


def source_of(data: Data, name: str, files: RowFiles, as_row: AsRow = dict_row) -> Source:
    """Return the `Source` for the argument `name`. Any rows in memory go to `files`."""
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike):
        return as_source(os.fspath(data))
    refuse_other_tables(data, name)
    settings = dict(data) if isinstance(data, Mapping) else {ROWS: data}
    _check_source(settings, name)
    path = str(settings.pop("path", name))
    has_rows, rows = ROWS in settings, settings.pop(ROWS, None)
    source = source_with(path, settings)
    return source.model_copy(update={"path": files.add(rows, name, as_row)}) if has_rows else source


class ConfigWithRows:
    """A validated config, whose rows in memory are not read until `written`. It changes no argument."""

    def __init__(self, config: ConfigSource, overrides: Overrides) -> None:
        self._rows: dict[str, tuple[Any, str]] = {}
        """Each source's rows and its name, by the path that it has for now."""
        if isinstance(config, Mapping):
            config = self._without_rows(config)
        if isinstance(overrides, Mapping):
            overrides = self._without_rows(overrides)
        self.config = load_config(config, overrides)

    def written(self, files: RowFiles) -> Config:
        """Write the rows to `files`, and return the config that names those files."""

        def on_disk(source: Source) -> Source:
            if source.path not in self._rows:
                return source
            return source.model_copy(update={"path": files.add(*self._rows[source.path])})

        data = self.config.data
        sources = {"train": tuple(map(on_disk, data.train)), "valid": tuple(map(on_disk, data.valid))}
        return self.config.model_copy(update={"data": data.model_copy(update=sources)})

    def _without_rows(self, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        copied = dict(values)
        for key, value in values.items():
            if (name := f"{prefix}{key}") in SOURCE_KEYS:
                copied[key] = self._sources(value, name)
            elif name == "data" and is_collection(value):
                raise UserError('\'data\' is a section. Give rows in memory as {"data": {"train": rows}}.')
            elif name == "data" and isinstance(value, Mapping):
                copied[key] = self._without_rows(value, "data.")
        return copied

    def _sources(self, value: Any, name: str) -> Any:
        if not (isinstance(value, list | tuple) and _lists_sources(value, name)):
            return self._source(value, name)
        return [self._source(entry, f"{name}.{place}") for place, entry in enumerate(value)]

    def _source(self, entry: Any, name: str) -> Any:
        refuse_other_tables(entry, name)
        if is_collection(entry):
            entry = {ROWS: entry}
        if not isinstance(entry, Mapping) or ("path" in entry and ROWS not in entry):
            return entry
        _check_source(entry, name)
        settings, path = dict(entry), f"<rows in memory {len(self._rows)}>"
        self._rows[path] = settings.pop(ROWS), name
        return settings | {"path": path}


def _lists_sources(entries: Sequence[Any], name: str) -> bool:
    """Return whether a list holds sources, and not rows. Refuse one that could be either."""
    dicts = [entry for entry in entries if isinstance(entry, Mapping)]
    named = [entry for entry in dicts if "path" in entry or ROWS in entry]
    if dicts and not named and isinstance(entries[0], Mapping):
        return all(entry.keys() <= _SETTINGS for entry in dicts)  # sources that lack their path
    for place, entry in enumerate(entries):
        if isinstance(entry, Mapping) and (unknown := [key for key in entry if key not in _SETTINGS]):
            refuse_other_tables(entry, f"{name}.{place}")
            raise UserError(
                f"Unknown setting '{name}.{place}.{unknown[0]}'. {_suggestion(str(unknown[0]))}If the dicts "
                f'in {name} are rows, and not sources with a path, give them as {{"{ROWS}": rows}}.'
            )
        if isinstance(entry, list | tuple) and entry and not isinstance(entry[0], Mapping):
            raise UserError(
                f"{name}.{place} is {shown(entry)}, which is neither a source nor a row. "
                'A row is a dict, such as {"prompt": "...", "response": "..."}.'
            )
    return True


def _suggestion(key: str) -> str:
    hint = did_you_mean(key, _SETTINGS)
    return f"{hint} " if hint.startswith("Did") else ""


def _check_source(settings: Mapping[str, Any], name: str) -> None:
    if ROWS not in settings and "path" not in settings:
        raise UserError(
            f"{name} is a dict, so it is a source and needs a 'path' or '{ROWS}'. Put a single row in a list."
        )
    if ROWS in settings and (key := next((key for key in _FOR_FILES if settings.get(key)), None)):
        raise UserError(f"{name} has rows in memory, so '{key}' does not apply. Take it out.")
