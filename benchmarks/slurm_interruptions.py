"""Does a Slurm job come back from 20 interruptions, and end at the weights of an unbroken one?

    python benchmarks/slurm_interruptions.py

It needs root and Slurm's programs (`.ci/install-slurm`), and starts the tests' cluster of two nodes. A tiny
model with dropout is submitted once. Its ranks have no Slurm programs on their PATH, as in a container, and
the submitting shell has SQUEUE_STATES=PENDING and SBATCH_EXPORT=NONE. Each start of the job is held in one
phase until it has been interrupted.
"""

import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

import dstrain
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import read_jsonl

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
from tests import tiny  # noqa: E402
from tests.cluster import faults, phases  # noqa: E402
from tests.cluster.processes import wait_for  # noqa: E402
from tests.cluster.real_slurm import Slurm, private_network, running_slurm  # noqa: E402

STEPS = 24
MINUTES = "60"
INTERRUPTIONS = [
    ("setting up", "time limit without a warning"),
    ("starting", "warning to the ranks"),
    ("tokenising train", "pre-emption with grace"),
    ("tokenising valid", "warning before the time limit"),
    ("tokenising valid", "failed node"),
    ("loading", "warning to the script"),
    ("loading", "killed rank"),
    ("loading", "pre-emption without grace"),
    (3, "warning before the time limit"),
    (5, "hung rank"),
    (7, "pre-emption with grace"),
    (10, "failed first node"),
    ("validating", "warning to the ranks"),
    ("validating", "pre-emption with grace"),
    ("saving", "killed rank"),
    ("saving", "warning to the ranks"),
    (21, "scontrol requeue"),
    ("exporting", "warning before the time limit"),
    ("exporting", "failed first node"),
    ("exporting", "pre-emption with grace"),
]
"""The moment, as a phase or a step, and the means, for each start of the job."""
OWN_FAULTS = {"killed rank": "SIGKILL", "hung rank": "hang"}
ODD_VARIABLES = {"SQUEUE_STATES": "PENDING", "SBATCH_EXPORT": "NONE"}


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, private_network() as network:
        if not network:
            sys.exit("This needs root, with the right to make namespaces, to start its own Slurm.")
        for folder in ("cluster", "work"):
            Path(name, folder).mkdir()
        os.chdir(Path(name, "work"))
        os.environ.update(PYTHONPATH=str(ROOT), XDG_CONFIG_HOME=name)
        write_config()
        with running_slurm(Path(name, "cluster"), network) as slurm:
            unbroken, _ = submit(slurm, "unbroken")
            slurm.ending(unbroken)
            job, log = submit(slurm, "interrupted", *planted_faults())
            for start, (moment, means) in enumerate(INTERRUPTIONS):
                interrupt(slurm, job, log, moment, means)
                await_requeue(slurm, job, log, start + 1)
                saved = max(RunFolder(Path("interrupted")).checkpoint_steps(), default=0)
                print(f"{start + 1}. {moment}, {means}: requeued, with step {saved} saved", file=sys.stderr)
            ending = slurm.ending(job)
        result = {"state": ending["JobState"], "restarts": int(ending["Restarts"])}
        if result["state"] != "COMPLETED":
            sys.exit(log.read_text())
        checks = compare(RunFolder(Path("interrupted")), RunFolder(Path("unbroken")))
    print(json.dumps(result | checks, indent=2))
    sys.exit(result["restarts"] != len(INTERRUPTIONS) or not all(checks.values()))


def write_config() -> None:
    rows = tiny.make_rows(108)
    config = {
        "model": {"name": str(tiny.save_masked_model(Path("model"), num_hidden_layers=1)), "dropout": 0.1},
        "data": {
            "train": str(tiny.write_rows(Path("train.jsonl"), rows[:100])),
            "valid": str(tiny.write_rows(Path("valid.jsonl"), rows[100:])),
        },
        "train": {"steps": STEPS, "batch_size": 7, "lr": 1e-3, "precision": "fp32", "timeout_minutes": 1},
        "validation": {"every_steps": 4, "samples": 0},
        "checkpoint": {"every_steps": 2, "keep_best": True},
    }
    Path("config.json").write_text(json.dumps(config))


def submit(slurm: Slurm, name: str, *setup: str) -> tuple[str, Path]:
    overrides = [f"output={name}", f"data.cache_dir={name}-tokens", phases.METHOD]
    flags = ["--nodes", "2", "--gpus-per-node", "0", "--partition", "spare", "--no-check"]
    flags += ["--time", MINUTES, "--signal-lead", "60"]
    flags += ["--program", f"/usr/bin/env PATH=/absent PYTHONPATH={ROOT} {sys.executable} -m dstrain"]
    flags += [f"--setup={line}" for line in setup]
    return slurm.submit("config.json", *overrides, *flags, **ODD_VARIABLES)


def planted_faults() -> list[str]:
    """Return the set-up lines that make each start wait, or fail, at its moment."""
    schedule = []
    for moment, means in INTERRUPTIONS:
        # A step or a save goes on once the signal has come. Anything else would outlast every time limit.
        action = OWN_FAULTS.get(means, "pause" if isinstance(moment, int) or moment == "saving" else "hold")
        rank = None if action == "hold" else 1
        schedule.append(("tokenising train" if moment == "starting" else moment, action, rank))
    return [
        *(f"export {name}={shlex.quote(value)}" for name, value in faults.schedule(*schedule).items()),
        '[ -n "$SLURM_RESTART_COUNT" ] || { touch paused; sleep 3600; }',
    ]


def interrupt(slurm: Slurm, job: str, log: Path, moment: int | str, means: str) -> None:
    if means in OWN_FAULTS:
        return
    if moment == "starting":
        wait_for(lambda: f"{job}.0" in slurm.ask("squeue", "--steps", "--noheader").split())
        wait_for(lambda: not slurm.run("pgrep", "--full", f"^{sys.executable} -m dstrain train").returncode)
    else:
        slurm.wait_for_pause(job, log)
    match means:
        case "warning to the ranks":
            slurm.ask("scancel", "--signal=USR2", job)
        case "warning to the script":
            slurm.ask("scancel", "--batch", "--signal=USR1", job)
        case "warning before the time limit":  # Slurm sends it, at its next look at the limits
            slurm.ask("scontrol", "update", f"JobId={job}", "EndTime=now+85seconds")
        case "time limit without a warning":
            slurm.reach_time_limit(job)
        case "pre-emption with grace" | "pre-emption without grace":
            grace = 0 if "without" in means else 300
            slurm.ask("scontrol", "update", "PartitionName=spare", f"GraceTime={grace}")
            slurm.preempt()
        case "failed node" | "failed first node":
            slurm.fail_node("n1" if "first" in means else "n2", job)
        case "scontrol requeue":
            slurm.ask("scontrol", "requeue", job)


def await_requeue(slurm: Slurm, job: str, log: Path, restarts: int) -> None:
    def is_back() -> bool:
        state = slurm.job(job)
        return int(state["Restarts"]) >= restarts and state["JobState"] in ("PENDING", "RUNNING")

    wait_for(lambda: is_back() or slurm.is_over(job))
    if not is_back():
        sys.exit(f"{log.read_text()}\nThe job did not come back from interruption {restarts}.")
    Path("paused").unlink(missing_ok=True)
    slurm.ask("scontrol", "update", f"JobId={job}", f"TimeLimit={MINUTES}")  # `interrupt` may have cut it


def compare(run: RunFolder, unbroken: RunFolder) -> dict[str, bool]:
    def losses(folder: RunFolder) -> list[tuple[int, float, float | None]]:
        return [(line["step"], line["loss"], line.get("valid_loss")) for line in read_jsonl(folder.metrics)]

    weights, right = (load_file(folder.path / "model" / "model.safetensors") for folder in (run, unbroken))
    return {
        "same_weights": weights.keys() == right.keys()
        and all(torch.equal(weights[name], right[name]) for name in right),
        "same_losses": losses(run) == losses(unbroken) and len(losses(run)) == STEPS,
        "same_checkpoints": run.checkpoint_steps() == unbroken.checkpoint_steps(),
        "checkpoints_whole": not any(
            found.damage for found in dstrain.status(run.path, verify=True).checkpoints
        ),
        "no_leftovers": not any(Path().rglob("*.partial")),
    }


if __name__ == "__main__":
    main()
