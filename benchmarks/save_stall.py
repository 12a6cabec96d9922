"""How long does a save hold training up, beside DeepSpeed's own `save_checkpoint`?

    python benchmarks/save_stall.py TRAIN.jsonl

One run on one engine. After each step it saves once, with dstrain and with DeepSpeed in turn. DeepSpeed
does not wait for the disk, and is not made to. dstrain's write is left to end before anything else is timed.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from measuring import machine

from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="JSON Lines with a prompt and a response")
    parser.add_argument("--model", default="FacebookAI/xlm-roberta-base")
    parser.add_argument("--saves", type=int, default=3, help="of each kind")
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        config = {
            "output": scratch,
            "model": {"name": options.model},
            "data": {"train": str(options.data.absolute())},
            "train": {"batch_size": 2},
            "checkpoint": {"every_steps": 1, "keep": 1},
        }
        stalls = run_job(
            Job("save_stall:time_saves", {"config": config, "saves": options.saves}), options.ranks
        )
    ratio = statistics.mean(stalls["dstrain"]) / statistics.mean(stalls["deepspeed"])
    print(json.dumps({"machine": machine(), "seconds": stalls, "ratio": round(ratio, 3)}, indent=2))


def time_saves(ranks, config: dict, saves: int) -> dict[str, list[float]]:
    from dstrain.config.schema import Config
    from dstrain.runs.saver import Saver
    from dstrain.training.loading import load_train_module
    from dstrain.training.loop import Loop
    from dstrain.training.reporter import Reporter
    from dstrain.training.trainer import Trainer

    trainer = Trainer(Config.parse(config), ranks)
    ranks.connect()
    ranks.from_main(trainer.folder.create)
    trainer.folder.metrics.touch()  # a save syncs it
    train_module = load_train_module(trainer.spec, trainer.meta_model, trainer.ds_config, None, ranks)
    saver = Saver(trainer.config.checkpoint, trainer.folder, trainer.record, ranks, train_module.state)
    loop = Loop(trainer.spec, trainer.spec.step_source, train_module, saver, Reporter())
    native = trainer.folder.path / "native"

    stalls: dict[str, list[float]] = {"dstrain": [], "dstrain, until on disk": [], "deepspeed": []}
    for step in range(1, 2 * saves + 1):
        metrics, _ = loop.take_step(step)
        started = time.perf_counter()
        if step % 2:
            saver.after_step(metrics, timer_due=False, final=False)
            stalls["dstrain"].append(round(time.perf_counter() - started, 2))
            saver.wait(must_succeed=True)
            stalls["dstrain, until on disk"].append(round(time.perf_counter() - started, 2))
        else:
            train_module.engine.deepspeed.save_checkpoint(native)
            stalls["deepspeed"].append(round(time.perf_counter() - started, 2))
            ranks.from_main(lambda: shutil.rmtree(native))
        os.sync()
        ranks.barrier()
    return stalls


if __name__ == "__main__":
    main()
