"""A model's generation settings, which an export keeps, with the stop tokens that training adds."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers

from dstrain.models.hf.hub import GENERATION_FILE, read_json


def read_generation(folder: Path) -> dict[str, Any]:
    """Read the settings with which transformers would generate from the model in `folder`.

    They stay plain JSON: `GenerationConfig` refuses to save some that published models have.
    """
    if (folder / GENERATION_FILE).is_file():
        values = read_json(folder / GENERATION_FILE)
    else:  # older models have them in config.json
        config, known = read_json(folder / "config.json"), vars(transformers.GenerationConfig())
        parts = (config.get("text_config") or {}, config.get("decoder") or {}, config)
        values = {
            key: value
            for part in parts
            if isinstance(part, dict)
            for key, value in part.items()
            if key in known and value is not None
        }
    values.pop("_from_model_config", None)  # with it, transformers 4 may prefer config.json
    return values


def listed_ids(ids: int | list[int] | None) -> list[int]:
    """Return an `eos_token_id`, which may be one id, several or None, as a list."""
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def add_stops(settings: dict[str, Any], ids: Iterable[int]) -> None:
    """Make generation with `settings` also end at the tokens `ids`."""
    own = listed_ids(settings.get("eos_token_id"))
    if new := [token for token in dict.fromkeys(ids) if token not in own]:
        settings["eos_token_id"] = own + new
