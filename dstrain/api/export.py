"""Export any checkpoint of a run."""

import logging
from pathlib import Path

from dstrain.config.arguments import checked
from dstrain.config.schema import ModelConfig, anchor
from dstrain.errors import UserError, explaining_os_error
from dstrain.models.hf.export_format import SHARD_BYTES
from dstrain.runs.checkpoint_choice import chosen_step
from dstrain.runs.export import export_checkpoint
from dstrain.runs.folder import open_run
from dstrain.runs.recovery import intact_checkpoint
from dstrain.storage.atomic import require_new_folder
from dstrain.storage.tensors import check_dtype

log = logging.getLogger(__name__)


@checked
def export(
    run: str | Path,
    output: str | Path,
    *,
    step: int | str | None = None,
    dtype: str | None = None,
    shard_bytes: int = SHARD_BYTES,
    base: str | None = None,
    merge: bool = False,
) -> Path:
    """Write a Hugging Face model folder from a run's checkpoint. This needs no GPU.

    A run that trained an adapter gives the adapter alone, unless `merge` is set. LoRA is in peft's format.

    Args:
        run: The run folder. A job may still be training in it.
        output: The folder to write, which must be new or empty.
        step: The checkpoint's step, or `best` for the best by `checkpoint.best_metric` or else by the
            validation loss. By default the last undamaged checkpoint.
        dtype: `fp32`, `bf16` or `fp16`. By default the run's precision, or `fp32` for an adapter.
        shard_bytes: The size at which a new safetensors file starts.
        base: Where the base model is now, if it has moved. A run needs its base model for any weights that it
            did not train, as with an adapter or `model.trim_vocab`.
        merge: Fold the run's LoRA adapter into the base model, and write the full model.

    Returns:
        The absolute path of `output`.

    Example:
        >>> folder = dstrain.export("runs/de-en", "de-en-bf16", dtype="bf16")
        >>> (folder / "model.safetensors").is_file()
        True
    """
    check_dtype(dtype)
    if isinstance(step, str) and step != "best":
        raise UserError(f"step is '{step}', but it must be an integer or 'best'.")
    folder, target = open_run(run), require_new_folder(output)
    checkpoint = intact_checkpoint(folder, chosen_step(folder, "best") if isinstance(step, str) else step)
    model = ModelConfig(name=anchor(base)) if base else None  # an adapter must find it from anywhere
    log.info(f"Exporting step {checkpoint.manifest.step}.")
    with explaining_os_error(f"Cannot export to {output}"):
        export_checkpoint(
            folder, checkpoint, target, dtype=dtype, shard_bytes=shard_bytes, base=model, merge=merge
        )
    return target
