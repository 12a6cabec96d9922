"""Dump a rank's stacks and recent collectives when the job hangs, to show where each rank was stuck."""

import faulthandler
import sys
from contextlib import suppress
from pathlib import Path

import torch

_FLIGHT_RECORDS = {"nccl": "_dump_nccl_trace_json", "gloo": "_dump_fr_trace_json"}


def write_hang_report(rank: int, folder: Path | None) -> None:
    """Write every thread's stack, and PyTorch's record of recent collectives, to `folder/hang-rank-<rank>.*`.

    Without a folder, only the stacks are written, to standard error.
    """
    with suppress(OSError, ValueError, RuntimeError):  # the job must end, whatever becomes of this
        if folder is None:
            print(f"The stacks of rank {rank}:", file=sys.stderr, flush=True)
            faulthandler.dump_traceback(2)
            return
        with (folder / f"hang-rank-{rank}.txt").open("w") as stacks:
            faulthandler.dump_traceback(stacks)
        backend = torch.distributed.get_backend()
        if dump := getattr(torch._C._distributed_c10d, _FLIGHT_RECORDS.get(backend, ""), None):
            (folder / f"hang-rank-{rank}.{backend}.json").write_bytes(dump())
