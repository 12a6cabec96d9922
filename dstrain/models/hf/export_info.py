"""`dstrain.json`: how an exported model was trained, and how it decodes."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dstrain.errors import UserError, first_line

FORMAT_VERSION = 1
EXPORT_INFO = "dstrain.json"


class ExportInfo(BaseModel):
    """The contents of an export's `dstrain.json`."""

    format_version: int = FORMAT_VERSION
    method: dict[str, Any]
    """The `method` section of the run's config, decoding settings included."""
    max_length: int
    step: int
    base_model: str
    base_fingerprint: str | None = None
    """The `WeightFiles.fingerprint` of the weights that training started from."""
    kept_ids: list[int] | None = None
    """The token ids that were trained, if the vocabulary was trimmed."""
    merged_from: list[tuple[str, float]] | None = None
    """For a merge of experts: each expert's name, and its weight in the merge."""
    training: dict[str, Any] | None = None
    """The data and the settings, for the model card."""


def read_export_info(folder: Path) -> ExportInfo | None:
    """Read the folder's `dstrain.json`, or return None for a model that dstrain did not export."""
    path = folder / EXPORT_INFO
    if not path.is_file():
        return None
    try:
        values = json.loads(path.read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise UserError(f"{folder} was exported by a newer dstrain. Upgrade dstrain to load it.")
        return ExportInfo.model_validate(values)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Export the run again.") from None
