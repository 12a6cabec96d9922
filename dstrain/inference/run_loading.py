"""Load a run's weights straight from the shards, or from its export if the latest are wanted and it has them.

The run may be training meanwhile, and deleting older checkpoints. The ranks agree on one that all have read.
"""

import json
import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from dstrain.checkpoint.manifest import Damage, find_damage, read_manifest
from dstrain.checkpoint.shards import Checkpoint
from dstrain.distributed.ranks import Ranks
from dstrain.errors import DstrainError, explaining_os_error
from dstrain.inference.model import Check, Model, load_folder, load_stored
from dstrain.models.hf.architecture import load_architecture
from dstrain.models.hf.export_info import read_export_info
from dstrain.runs.checkpoint_choice import (
    Choice,
    DamagedCheckpoint,
    MissingCheckpoint,
    chosen_step,
    kept_steps,
)
from dstrain.runs.export import Export
from dstrain.runs.export_origin import checkpoint_fingerprint, export_is_current
from dstrain.runs.folder import RunFolder

log = logging.getLogger(__name__)

_ATTEMPTS = 5


class _Replaced(Exception):
    """The run has deleted or replaced what was being read. All ranks raise this together."""


@dataclass(frozen=True)
class RunLoader:
    """Loads a run's weights, as their export would give them."""

    folder: RunFolder
    device: torch.device
    dtype: torch.dtype
    check: Check | None = None
    ranks: Ranks | None = None
    """The job's ranks, which must all call `load`, or None if this process works alone."""
    checkpoint: Choice = None
    """A step, or `best`. No other stands in for a damaged one, as it does for the default, the latest."""

    def load(self) -> Model:
        for _ in range(_ATTEMPTS):
            try:
                if self.checkpoint is not None:
                    return self._from_chosen()
                if self._from_main(lambda: export_is_current(self.folder)):
                    return self._on_every_rank(self._from_export, self._export_identity)
                return self._from_checkpoint(self._latest_intact_step())
            except _Replaced:
                log.info("The run has replaced the weights that were being read. Taking its newer ones.")
        raise DstrainError(
            f"{self.folder.path} deletes its checkpoints before they can be read, or not all ranks see them. "
            "Raise its checkpoint.keep, or use `dstrain export`."
        )

    def _from_chosen(self) -> Model:
        step = self._from_main(lambda: chosen_step(self.folder, self.checkpoint))
        if not self._from_main(self.folder.checkpoint_steps):
            return self._on_every_rank(self._from_export, self._export_identity)
        if damage := self._damage(step):
            raise DamagedCheckpoint(f"The checkpoint {self.folder.checkpoint(step)} is damaged: {damage}.")
        return self._from_checkpoint(step)

    def _from_export(self) -> Model:
        return load_folder(str(self.folder.model), self.device, self.dtype, self.check)

    def _export_identity(self) -> str | None:
        info = read_export_info(self.folder.model)
        return f"{info.step} {info.checkpoint}" if info else None

    def _latest_intact_step(self) -> int:
        for step in reversed(self._from_main(lambda: kept_steps(self.folder))):
            if not (damage := self._damage(step)):
                return step
            log.warning(f"The checkpoint {self.folder.checkpoint(step).name} is damaged: {damage}.")
        raise DstrainError(f"No checkpoint in {self.folder.path} is whole.")

    def _damage(self, step: int) -> str | None:
        """Verify a checkpoint. Each rank hashes its own part of the files."""
        part, parts = (self.ranks.rank, self.ranks.size) if self.ranks else (0, 1)
        path = self.folder.checkpoint(step)
        try:
            own = find_damage(path, part, parts)
        except OSError as error:
            own = f"it cannot be read ({error.strerror})"
        damage = next(filter(None, _gather(self.ranks, own)), None)
        if damage and not all(_gather(self.ranks, path.exists())):
            raise _Replaced
        return damage

    def _from_checkpoint(self, step: int) -> Model:
        path = self.folder.checkpoint(step)
        log.info(f"Reading step {step} from its checkpoint.")

        def load() -> Model:
            export = Export.of(self.folder, Checkpoint.open(path))
            with tempfile.TemporaryDirectory(prefix="dstrain-") as scratch:
                # The config and the tokenizer go through files, so that they load just as an export's do.
                with explaining_os_error(f"Cannot write to {scratch}"):
                    export.write_description(Path(scratch))
                architecture = replace(load_architecture(scratch), name=str(self.folder.path))
                return load_stored(architecture, export.stored, self.device, self.dtype, self.check)

        def identity() -> str | None:
            try:
                return checkpoint_fingerprint(read_manifest(path))
            except Damage:
                return None

        return self._on_every_rank(load, identity)

    def _on_every_rank(self, load: Callable[[], Model], identity: Callable[[], str | None]) -> Model:
        """Return what `load` gives, if all ranks read the same content: `identity` names what is there."""
        expected, model = self._from_main(identity), None
        try:
            model = load() if expected else None
        except Exception:
            if identity() == expected:
                raise
        # Files that were deleted after they had been opened were still read whole.
        if not all(_gather(self.ranks, model is not None and identity() in (expected, None))):
            raise _Replaced
        assert model is not None
        return model

    def _from_main(self, compute: Callable[[], Any]) -> Any:
        return from_main(self.ranks, compute)


def from_main(ranks: Ranks | None, compute: Callable[[], Any]) -> Any:
    """Give every rank the JSON value that rank 0 computes, or raise its `MissingCheckpoint` on all."""
    value = missing = None
    try:
        value = compute() if ranks is None or ranks.is_main else None
    except MissingCheckpoint as error:
        missing = str(error)
    value, missing = _gather(ranks, [value, missing])[0]
    if missing:
        raise MissingCheckpoint(missing)
    return value


def _gather(ranks: Ranks | None, value: Any) -> list[Any]:
    """All-gather a JSON value through the store, which waits for a slow rank without a timeout."""
    return list(map(json.loads, ranks.post_to_all(json.dumps(value)))) if ranks else [value]
