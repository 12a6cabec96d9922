"""Run a job on real NCCL ranks, even on a machine with one GPU."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job


def on_ranks(function, ranks, *, gpus=True, **arguments):
    """`function` is `module:name`. Returns what it gives on rank 0, for the `Ranks` and these arguments."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {**os.environ, "WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"OMP_NUM_THREADS": "1", "NCCL_SOCKET_IFNAME": "lo"}
    shared |= {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as scratch:
        job, result, log = (Path(scratch, name) for name in ("job", "result", "log"))
        job.write_text(json.dumps([function, arguments]))
        with log.open("ab") as output:
            processes = [
                subprocess.Popen(
                    [sys.executable, "-m", "tests.gpu.launch", job, result],
                    env=shared | _placement(rank, ranks),
                    cwd=Path(__file__).parents[2],
                    stdout=output,
                    stderr=output,
                )
                for rank in range(ranks)
            ]
        assert not any([process.wait() for process in processes]), log.read_text()[-6000:]  # noqa: C419
        return json.loads(result.read_text())


def _placement(rank, ranks):
    if ranks <= torch.cuda.device_count():
        return {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    # NCCL allows one rank for each GPU of a node. As two nodes, the ranks share a card and talk by sockets.
    return {"RANK": str(rank), "LOCAL_RANK": "0", "NCCL_HOSTID": f"node{rank}", "NCCL_IB_DISABLE": "1"}


if __name__ == "__main__":
    values = run_job(Job(*json.loads(Path(sys.argv[1]).read_text())))
    if os.environ["RANK"] == "0":
        Path(sys.argv[2]).write_text(json.dumps(values))
