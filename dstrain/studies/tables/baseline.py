"""Find the group of runs that a comparison's `--baseline` names."""

import re
from pathlib import Path
from typing import Any

from dstrain.config.loading import parse_assignments
from dstrain.config.scalars import Unquoted
from dstrain.errors import UserError, did_you_mean
from dstrain.studies.groups import Group
from dstrain.studies.labels import listed, spelled


def find_baseline(groups: list[Group], wanted: str | None) -> Group:
    """Return the one group that `wanted` names: by a path or a model's name, or by `key=value,key=value`."""
    if wanted is None:
        return groups[0]
    path = Path(wanted).expanduser().resolve()
    matches = [group for group in groups if any(run.folder.is_relative_to(path) for run in group.runs)]
    if not matches and "=" in wanted and not path.exists():
        matches = _with_settings(groups, parse_assignments(re.split(r", *(?=[\w.]+=)", wanted)))
    if len(matches) == 1:
        return matches[0]
    rows = listed([f"'{group.label}'" for group in matches or groups])
    if matches:
        raise UserError(f"--baseline {wanted} fits {len(matches)} rows. Name one of them: {rows}.")
    raise UserError(f"--baseline {wanted} fits no row of finished runs among the arguments. They are {rows}.")


def _with_settings(groups: list[Group], wanted: dict[str, Any]) -> list[Group]:
    known = {key for group in groups for key in group.settings}
    if unknown := sorted(wanted.keys() - known):
        hint = did_you_mean(unknown[0], known)
        raise UserError(
            f"--baseline: no row has the setting '{unknown[0]}'. {hint * (len(hint) < 200)}".strip()
        )
    return [group for group in groups if all(_has(group, key, value) for key, value in wanted.items())]


def _has(group: Group, key: str, value: Any) -> bool:
    if key not in group.settings:
        return False
    own = group.settings[key]
    if isinstance(value, str) and own == str(Path(value).expanduser().absolute()):
        return True
    return group.labels.get(key) == spelled(value) or own in (value, _typed(value))


def _typed(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_typed, value))
    return value.value if isinstance(value, Unquoted) else value
