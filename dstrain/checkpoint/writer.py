"""Write a checkpoint on a background thread, and commit it atomically.

Every rank writes its shard into a hidden `.partial` folder. Once all have reported success, rank 0 adds the
manifest and renames the folder. That rename, in `CheckpointWriter._write_and_commit`, is the commit: a job
that is killed before it leaves no checkpoint of this step, and the earlier ones intact.
"""

import json
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dstrain.checkpoint.manifest import FileRecord, Manifest
from dstrain.checkpoint.shards import EXTRAS_FILE, Snapshot, shard_file
from dstrain.distributed.ranks import Ranks
from dstrain.storage import atomic
from dstrain.storage.tensors import specs_of, write_safetensors


class CheckpointWriter:
    """One rank's background writer of checkpoints, which runs one save at a time."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[str | None] | None = None
        self._host_copies: dict[str, Tensor] = {}

    def start(
        self,
        folder: Path,
        step: int,
        snapshot: Snapshot,
        extras: Mapping[str, Tensor],
        run: dict[str, Any],
        *,
        copy: bool,
        on_commit: Callable[[], None],
    ) -> None:
        """Begin a save in the background. Call on every rank, after `collect` for the previous save.

        Args:
            folder: The checkpoint's final path, which appears only at the commit.
            snapshot: This rank's shards.
            extras: Tensors that are the same on every rank. Rank 0 writes them.
            run: JSON values to store as `Manifest.run`.
            copy: Whether to copy the shards to host memory first. If not, the live tensors are written, so
                the caller must `collect` before it trains on.
            on_commit: Called on rank 0's writer thread, just after the commit.
        """
        if copy:
            snapshot = replace(snapshot, tensors=self._copy_to_host(snapshot.tensors))
        extras = {name: tensor.detach().to("cpu", copy=True) for name, tensor in extras.items()}
        about = {"step": step, "updates": snapshot.updates, "shapes": snapshot.shapes, "run": run}
        contents = {shard_file(self._ranks.rank): snapshot.tensors}
        contents |= {EXTRAS_FILE: extras} if self._ranks.is_main else {}
        self._pending = self._thread.submit(self._write_and_commit, folder, contents, about, on_commit)

    def after_save(self, work: Callable[[], None]) -> None:
        """Call `work` on the writer thread, once the save in progress is over. `collect` waits for it too."""
        save = self._pending

        def then_work() -> str | None:
            failure = save.result() if save else None
            work()
            return failure

        self._pending = self._thread.submit(then_work)

    @property
    def finished(self) -> bool:
        """Whether a save has ended and has not been collected."""
        return self._pending is not None and self._pending.done()

    def collect(self) -> str | None:
        """Wait for this rank's part of the save in progress, and return why the save failed, or None.

        Only rank 0 waits for the commit, and only rank 0 learns of a failure to write.
        """
        pending, self._pending = self._pending, None
        return pending.result() if pending else None

    def _copy_to_host(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not self._host_copies:  # kept for the next save, since allocating costs more than copying
            sizes = [len(tensor) for tensor in tensors.values()]
            self._host_copies = dict(zip(tensors, torch.empty(sum(sizes)).split(sizes), strict=True))
        return {name: self._host_copies[name].copy_(tensor) for name, tensor in tensors.items()}

    def _write_and_commit(
        self, folder: Path, contents: Mapping[str, Any], about: dict[str, Any], on_commit: Callable[[], None]
    ) -> str | None:
        """Write this rank's files and, on rank 0, commit the checkpoint. Runs on the writer thread.

        The ranks send rank 0 their files' checksums, or an error, through the rendezvous key-value store,
        since collectives are for the main thread. If none failed, rank 0 writes the manifest and commits
        with `atomic.publish`.
        """
        ranks = self._ranks
        partial = folder.with_name(f".{folder.name}.{ranks.launch_id}.partial")
        receipt: dict[str, Any] = {"files": {}, "error": None}
        try:
            partial.mkdir(parents=True, exist_ok=True)
            for name, tensors in contents.items():
                receipt["files"][name] = _write_file(partial / name, tensors).model_dump()
        except OSError as error:
            receipt["error"] = f"rank {ranks.rank}: {error.strerror or error}"

        receipts = [json.loads(text) for text in ranks.post_to_main(json.dumps(receipt))]
        if not ranks.is_main:
            return None
        failure = next((receipt["error"] for receipt in receipts if receipt["error"]), None)
        try:
            if failure is None:
                files = {name: record for receipt in receipts for name, record in receipt["files"].items()}
                Manifest(ranks=ranks.size, files=files, **about).write(partial)
                atomic.publish(partial, folder)
                on_commit()
        except OSError as error:
            failure = str(error.strerror or error)
        atomic.remove(partial)
        return failure


def _write_file(path: Path, tensors: Mapping[str, Tensor]) -> FileRecord:
    checksum = write_safetensors(path, specs_of(tensors), tensors.__getitem__)
    atomic.sync(path)
    return FileRecord(size=path.stat().st_size, xxh3_128=checksum)
