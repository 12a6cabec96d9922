"""Does a run survive SIGKILL at any moment?

    python benchmarks/kill_and_resume.py

A tiny model saves at every step. Each start is killed at a random moment of its training, every other one
while a checkpoint is being written, and the next start has another number of ranks. A kill is survived if
all checkpoints are then whole, the next start goes on from the last one, and its losses are those of an
unbroken run.
"""

import argparse
import contextlib
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import dstrain_command

import dstrain
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import read_jsonl

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import tiny

TOLERANCE = 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        config = write_config(scratch, steps=6 * options.kills)
        unbroken = dstrain.train(
            config, [f"output={scratch / 'unbroken'}", "checkpoint.every_steps=null"], ranks=1
        )
        expected = losses(RunFolder(Path(unbroken.output)))

        run, ranks, survived, during_saves = RunFolder(scratch / "killed"), 0, 0, 0
        for start in range(options.kills + 1):
            ranks = chance.choice([count for count in (1, 1, 1, 2, 2, 2, 3) if count != ranks])
            saved = max(run.checkpoint_steps(), default=0)
            with training(config, ranks, scratch / "log") as process:
                if start == options.kills:
                    process.wait()
                else:
                    await_moment(process, run, chance, in_a_save=start % 2 == 0)
            during_saves += is_saving(run)
            went_on = (f"Continuing from step {saved} " if saved else "Training for") in (
                scratch / "log"
            ).read_text()
            whole = not any(found.damage for found in dstrain.status(run.path, verify=True).checkpoints)
            same = all(
                math.isclose(*pair, rel_tol=TOLERANCE) for pair in zip(losses(run), expected, strict=False)
            )
            survived += start > 0 and went_on and whole and same
            print(
                f"start {start}: {ranks} ranks, from step {saved}, fine: {went_on, whole, same}",
                file=sys.stderr,
            )

        errors = [abs(loss / right - 1) for loss, right in zip(losses(run), expected, strict=True)]
        result = {"kills": options.kills, "survived": survived, "during_saves": during_saves}
        result |= {
            "state": dstrain.status(run.path).state,
            "steps": len(errors),
            "worst_loss_error": max(errors),
        }
    print(json.dumps(result, indent=2))
    sys.exit(survived != options.kills or result["state"] != "finished")


def write_config(scratch: Path, steps: int) -> Path:
    config = {
        "output": str(scratch / "killed"),
        "model": {"name": str(tiny.save_masked_model(scratch / "model", num_hidden_layers=1)), "dropout": 0},
        "data": {"train": str(tiny.write_rows(scratch / "rows.jsonl", tiny.make_rows(100)))},
        "train": {"steps": steps, "batch_size": 7, "lr": 1e-3, "schedule": "cosine", "precision": "fp32"},
        "checkpoint": {"every_steps": 1},
    }
    (scratch / "config.json").write_text(json.dumps(config))
    return scratch / "config.json"


@contextlib.contextmanager
def training(config: Path, ranks: int, log: Path):
    """Start the run, and kill all its processes at the end of the block."""
    with log.open("wb") as output:
        command = dstrain_command("train", config, "--ranks", ranks)
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if process.returncode > 0:
        sys.exit(log.read_text())


def await_moment(process: subprocess.Popen, run: RunFolder, chance: random.Random, in_a_save: bool) -> None:
    """Wait until the run is a few steps further than it ever was, and then for a random time or a save."""

    def wait_until(condition, limit=math.inf):
        deadline = time.monotonic() + limit
        while not condition() and time.monotonic() < deadline:
            if process.poll() is not None:
                raise SystemExit("The run ended before it could be killed.")
            time.sleep(0.001 if in_a_save and limit < math.inf else 0.01)

    target = len(losses(run)) + chance.randint(1, 3)
    wait_until(lambda: len(losses(run)) >= target)
    if in_a_save:
        wait_until(lambda: is_saving(run), limit=5)
    time.sleep(chance.uniform(0, 0.005 if in_a_save else 0.1))


def is_saving(run: RunFolder) -> bool:
    return any(run.checkpoints.glob(".*.partial"))


def losses(run: RunFolder) -> list[float]:
    lines = read_jsonl(run.metrics)
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1)), "each step is logged once"
    return [line["loss"] for line in lines]


if __name__ == "__main__":
    main()
