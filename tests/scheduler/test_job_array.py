"""Libraries of experts and sweeps, as job arrays on a real Slurm."""

import json
import re
from pathlib import Path

import pytest

import dstrain
from dstrain.config.loading import dump_config
from dstrain.experts.library import open_library
from tests import tiny
from tests.cluster import faults
from tests.cluster.faulty_methods import METHOD
from tests.cluster.processes import errors, losses, wait_for
from tests.experts.samples import TASKS, fill_here, library_config, rows_of
from tests.launching import DSTRAIN, train_here


def test_three_experts_share_the_largest_array_of_two_tasks_and_one_is_requeued(slurm, lm, embedder):
    rows = tiny.write_rows(Path("rows.jsonl").absolute(), rows_of(*TASKS))
    config = library_config(
        "library", lm("t5"), rows, embedder, "method.name=tests.cluster.faulty_methods:EventfulSft"
    )
    Path("config.yaml").write_text(dump_config(config))
    only_once = '[ "$SLURM_ARRAY_TASK_ID$SLURM_RESTART_COUNT" = 1 ] || unset TEST_FAULT'
    flags = ["--gpus-per-node", "0", "--time", "60", "--setup", only_once]
    printed = slurm.ask(*DSTRAIN, "submit", "config.yaml", *flags, **faults.plan(2, "pause", 0))
    job = re.match(r"Submitted job (\d+)", printed)[1]

    wait_for(lambda: Path("paused").exists() or slurm.is_over(f"{job}_1"))
    wait_for(lambda: slurm.is_over(f"{job}_0"))  # it finishes while the other holds its run
    slurm.ask("scancel", "--signal=USR2", f"{job}_1")
    endings = [slurm.ending(f"{job}_{task}") for task in (0, 1)]
    said = "".join(log.read_text() for log in Path("library/slurm").glob("*.log"))
    assert [(end["JobState"], end["Restarts"]) for end in endings] == [
        ("COMPLETED", "0"),
        ("COMPLETED", "1"),
    ], said
    assert "Continuing from step 2 of 3" in said and not errors(said)

    library, unbroken = open_library("library"), open_library(fill_here(config, "output=unbroken").library)
    assert [expert.name for expert in library.experts()] == sorted(TASKS)
    for name in TASKS:
        assert losses(library.run(name).path) == pytest.approx(losses(unbroken.run(name).path), rel=1e-4)


def test_two_commands_take_a_sweep_through_a_kill_and_a_cancelled_task_to_a_table(slurm, make_config, pairs):
    settings = [f"data.valid={pairs / 'valid.jsonl'}", "validation.samples=0", "checkpoint.every_steps=1"]
    Path("config.yaml").write_text(dump_config(make_config("sweep", METHOD, *settings)))
    command = [*DSTRAIN, "submit", "config.yaml", "--vary", "train.lr=1e-2,1e-3", "--seeds", "3"]
    command += ["--gpus-per-node", "0", "--time", "60"]
    kill, pause = (faults.plan(3, action, 0)["TEST_FAULT"] for action in ("SIGKILL", "pause"))
    first_two = f"""
        if [[ ! $SLURM_RESTART_COUNT ]] && mkdir "task $SLURM_ARRAY_TASK_ID" 2>/dev/null; then
            faults=('{kill}' '{pause}'); export TEST_FAULT=${{faults[SLURM_ARRAY_TASK_ID]}}
        fi"""
    Path("faults.sh").write_text(first_two)
    printed = slurm.ask(*command, "--setup", ". ./faults.sh", "--max-parallel", "2")
    first, *others = re.findall(r"(?:jobs?|,) (\d+)", printed)
    assert len(others) == 2  # this cluster's arrays have two tasks

    def states():
        return [run["state"] for run in json.loads(slurm.ask(*DSTRAIN, "status", "sweep", "--json"))["runs"]]

    wait_for(lambda: Path("paused").exists() or slurm.is_over(f"{first}_1"))
    assert states()[1:] == ["running", *["queued"] * 4]
    assert "nothing was queued" in slurm.ask(*command, "--no-check")
    slurm.ask("scancel", f"{first}_1")
    assert [slurm.ending(f"{first}_0")[key] for key in ("JobState", "Restarts")] == ["COMPLETED", "1"]
    for job in others:
        assert [slurm.ending(f"{job}_{task}")["JobState"] for task in (0, 1)] == ["COMPLETED"] * 2
    assert states() == ["finished", "stopped", *["finished"] * 4]

    again = re.match(r"Submitted job (\d+)", slurm.ask(*command))[1]
    assert slurm.ending(f"{again}_0")["JobState"] == "COMPLETED"
    assert "Continuing from step" in Path(f"sweep/slurm/{again}_0.log").read_text()
    for rate in (0.01, 0.001):
        train_here(make_config(f"alone-{rate}", f"train.lr={rate}"))
        assert losses(f"sweep/train.lr={rate}/seed-0") == pytest.approx(losses(f"alone-{rate}"), rel=1e-5)

    table = dstrain.compare("sweep")
    assert [(row["labels"], row["n"]) for row in table.rows] == [
        ({"train.lr": r}, 3) for r in ("0.01", "0.001")
    ]
    for row in table.rows:
        logged = [dstrain.status(run).checkpoints[-1].valid_loss for run in row["runs"]]
        assert row["scores"]["valid_loss"]["mean"] == pytest.approx(sum(logged) / 3)
    assert table.rows[1]["scores"]["valid_loss"]["difference"]["test"] == "paired"
