"""The bundled configs, which commands accept by name, with their data and their models' sizes."""

import json
from pathlib import Path
from typing import Any

from dstrain.errors import UserError, did_you_mean

_FOLDER = Path(__file__).parent


def names() -> list[str]:
    """Return the names of the bundled recipes, sorted."""
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def text(name: str) -> str:
    """Return a recipe's YAML, with `{recipes}` replaced by the path of this package's folder."""
    if name not in names():
        raise UserError(f"There is no recipe '{name}'. {did_you_mean(name, names())}")
    folder = str(_FOLDER).replace("'", "''")  # the recipes put it between single quotes
    return (_FOLDER / f"{name}.yaml").read_text(encoding="utf-8").replace("{recipes}", folder)


def summary(name: str) -> str:
    """Return a recipe's one-line description, which is the comment on its first line."""
    return text(name).splitlines()[0].removeprefix("# ")


def architecture(model: str) -> dict[str, Any] | None:
    """Return the bundled config.json values for a Hub name that a recipe uses, or None for other models."""
    return json.loads((_FOLDER / "architectures.json").read_bytes()).get(model)
