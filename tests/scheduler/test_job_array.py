"""A library of experts, filled by a job array on a real Slurm."""

import re
from pathlib import Path

import pytest

from dstrain.config.loading import dump_config
from dstrain.experts.library import open_library
from tests import tiny
from tests.cluster import faults
from tests.cluster.processes import errors, losses, wait_for
from tests.experts.samples import TASKS, fill_here, library_config, rows_of
from tests.launching import DSTRAIN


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
