"""`dstrain.json`: how an exported model was trained, and how it decodes."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from dstrain.errors import UserError, first_line

FORMAT_VERSION = 2
EXPORT_INFO = "dstrain.json"


class DiffusionInfo(BaseModel):
    """What a sampler must know of a diffusion model. A model's config holds it under the key `diffusion`."""

    objective: Literal["length_head", "canvas", "block"]
    """What decides a response's length: a head, or end tokens under full or under block attention."""
    mask_token_id: int
    """The token that stands for what is still to be written."""
    shift: bool = False
    """Whether token i is predicted from the hidden state at position i - 1."""
    block_size: int | None = None
    """The size of the attention's blocks, or None for full attention."""
    canvas: int | None = None
    """Training padded each response to a multiple of this, if that is known."""
    end_token_ids: list[int] = []
    """The tokens that end a response, if that is known."""
    end_text: str | None = None
    """Plain text with which the chat template ends a response."""
    prefills_reply: bool = True
    """Whether a prompt includes what the template writes before a plain answer, such as an empty thought."""


class MergeInfo(BaseModel):
    """How experts are merged."""

    algorithm: str = "linear"
    """`linear`, `ties` or `dare`."""
    density: float | None = None
    """For `ties` and `dare`: the share of each task vector's entries that is kept."""
    seed: int | None = None
    """For `dare`: decides which entries those are."""


class ExportInfo(BaseModel):
    """The contents of an export's `dstrain.json`."""

    format_version: int = FORMAT_VERSION
    method: dict[str, Any]
    """The `method` section of the run's config, decoding settings included."""
    max_length: int
    step: int
    checkpoint: str | None = None
    """The `checkpoint_fingerprint` of the checkpoint that was exported. Version 1 lacks it."""
    base_model: str
    base_fingerprint: str | None = None
    """The `WeightFiles.fingerprint` of the weights that training started from."""
    kept_ids: list[int] | None = None
    """The token ids that were trained, if the vocabulary was trimmed."""
    merged_from: list[tuple[str, float]] | None = None
    """For a merge of experts: each expert's name, and its weight in the merge."""
    merge: MergeInfo | None = None
    """For a merge of experts: its algorithm. Version 1 lacks it, and its merges are linear."""
    training: dict[str, Any] | None = None
    """The data and the settings, for the model card."""
    diffusion: DiffusionInfo | None = None
    """For a diffusion model. Version 1 lacks it."""
    resized: dict[str, int] = {}
    """For an adapter: the sizes in its base model's config that training changed. Version 1 lacks it."""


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
