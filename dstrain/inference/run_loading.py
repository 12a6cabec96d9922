"""Load a run's latest weights: from its export if that is current, or else straight from the shards.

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
from dstrain.errors import DstrainError, UserError, explaining_os_error
from dstrain.inference.model import Check, Model, load_folder, load_stored
from dstrain.models.hf.architecture import load_architecture
from dstrain.models.hf.export_info import read_export_info
from dstrain.runs.export import Export
from dstrain.runs.export_origin import checkpoint_fingerprint, export_is_current
from dstrain.runs.folder import RunFolder

log = logging.getLogger(__name__)

_ATTEMPTS = 5


class _Replaced(Exception):
    """The run has deleted or replaced what was being read. All ranks raise this together."""


@dataclass(frozen=True)
class RunLoader:
    """Loads a run's latest weights, as their export would give them."""

    folder: RunFolder
    device: torch.device
    dtype: torch.dtype
    check: Check | None = None
    ranks: Ranks | None = None
    """The job's ranks, which must all call `load`, or None if this process works alone."""

    def load(self) -> Model:
        for _ in range(_ATTEMPTS):
            try:
                if self._from_main(lambda: export_is_current(self.folder)):
                    return self._on_every_rank(self._from_export, self._export_identity)
                return self._from_checkpoint(self._latest_intact_step())
            except _Replaced:
                log.info("The run has replaced the weights that were being read. Taking its newer ones.")
        raise DstrainError(
            f"{self.folder.path} deletes its checkpoints before they can be read, or not all ranks see them. "
            "Raise its checkpoint.keep, or use `dstrain export`."
        )

    def _from_export(self) -> Model:
        return load_folder(str(self.folder.model), self.device, self.dtype, self.check)

    def _export_identity(self) -> str | None:
        info = read_export_info(self.folder.model)
        return f"{info.step} {info.checkpoint}" if info else None

    def _latest_intact_step(self) -> int:
        """Verify checkpoints from the latest back. Each rank hashes its own part of the files."""
        part, parts = (self.ranks.rank, self.ranks.size) if self.ranks else (0, 1)
        steps = self._from_main(self.folder.checkpoint_steps)
        if not steps:
            raise UserError(f"{self.folder.path} has no checkpoint yet.")
        for step in reversed(steps):
            path = self.folder.checkpoint(step)
            try:
                own = find_damage(path, part, parts)
            except OSError as error:
                own = f"it cannot be read ({error.strerror})"
            if not (damage := next(filter(None, self._gather(own)), None)):
                return step
            if not all(self._gather(path.exists())):
                raise _Replaced
            log.warning(f"The checkpoint {path.name} is damaged: {damage}.")
        raise DstrainError(f"No checkpoint in {self.folder.path} is whole.")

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
        if not all(self._gather(model is not None and identity() in (expected, None))):
            raise _Replaced
        assert model is not None
        return model

    def _from_main(self, compute: Callable[[], Any]) -> Any:
        return self._gather(compute() if self.ranks is None or self.ranks.is_main else None)[0]

    def _gather(self, value: Any) -> list[Any]:
        """All-gather a JSON value through the store, which waits for a slow rank without a timeout."""
        return list(map(json.loads, self.ranks.post_to_all(json.dumps(value)))) if self.ranks else [value]
