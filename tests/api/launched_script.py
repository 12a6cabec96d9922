"""What a user's script does on each of a launcher's two ranks."""

import json
import os
from pathlib import Path

import torch.distributed as dist

import dstrain
from dstrain.distributed import worker


def script(rank, environment, config, model, rows, decoding):
    os.environ.update(environment, RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    os.dup2(os.open(f"errors-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    store = dist.FileStore("store", -1)  # so that the test opens no port
    worker._network_store = lambda identity: store
    dstrain.train(config, {"data.train": rows})
    scores = dstrain.evaluate(model, rows, ["loss", {"rows": lambda p, r: len(p)}], decoding=decoding)
    Path(f"scores-{rank}").write_text(json.dumps(scores))
    dstrain.evaluate(model, rows[rank:])
