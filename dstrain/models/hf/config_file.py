"""Read a model's config.json as the config of a stock class with plain weights."""

from pathlib import Path
from typing import Any

import transformers

from dstrain.errors import UserError, first_line
from dstrain.models.hf.hub import read_json
from dstrain.models.hf.quantised import quantisation_of
from dstrain.models.hf.released import released_config


def read_config(name: str, folder: Path) -> Any:
    """Return the transformers config of the model `name` in `folder`. Remote code never runs.

    It has no `quantization_config`, since the weights are dequantised as they are read.
    """
    quantisation_of(read_json(folder / "config.json"), name)
    try:
        config = released_config(name, folder) or transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False
        )
    except UserError:
        raise
    except Exception as error:  # configs validate themselves with errors of many types
        raise UserError(f"Cannot use the config.json of {name}: {first_line(error)}") from None
    for part in with_sub_configs(config):
        vars(part).pop("quantization_config", None)
    return config


def with_sub_configs(config: Any) -> list[Any]:
    """Return a transformers config and all those within it, such as an encoder's and a decoder's."""
    inner = [value for value in vars(config).values() if isinstance(value, transformers.PreTrainedConfig)]
    return [config, *(part for value in inner for part in with_sub_configs(value))]


def set_size(config: Any, key: str, size: int) -> None:
    """Change a size such as `vocab_size`, together with the settings that repeat it."""
    old = getattr(config, key)
    for part in with_sub_configs(config):
        for name in (key, f"decoder_{key}", f"{key}_per_layer_input"):
            if getattr(part, name, None) == old:
                setattr(part, name, size)
