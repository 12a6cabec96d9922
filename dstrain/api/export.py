"""Export any checkpoint of a run."""

import logging
from pathlib import Path

from dstrain.config.schema import ModelConfig, anchor
from dstrain.errors import explaining_os_error
from dstrain.models.hf.export_format import SHARD_BYTES
from dstrain.runs.export import export_checkpoint
from dstrain.runs.folder import open_run
from dstrain.runs.recovery import whole_checkpoint
from dstrain.storage.atomic import new_folder
from dstrain.storage.tensors import check_dtype

log = logging.getLogger(__name__)


def export(
    run: str | Path,
    output: str | Path,
    *,
    step: int | None = None,
    dtype: str | None = None,
    shard_bytes: int = SHARD_BYTES,
    base: str | None = None,
    merge: bool = False,
) -> Path:
    """Write a Hugging Face folder from the checkpoint of `step`, or the last whole one.

    `base` says where the base model is now, for a run that needs it and has moved. A run with an adapter
    gives a peft adapter, or with `merge` the base model with the adapter folded in.
    """
    check_dtype(dtype)
    folder, target = open_run(run), new_folder(output)
    checkpoint = whole_checkpoint(folder, step)
    model = ModelConfig(name=anchor(base)) if base else None  # an adapter must find it from anywhere
    log.info(f"Exporting step {checkpoint.manifest.step}.")
    with explaining_os_error(f"Cannot export to {output}"):
        export_checkpoint(
            folder, checkpoint, target, dtype=dtype, shard_bytes=shard_bytes, base=model, merge=merge
        )
    return target
