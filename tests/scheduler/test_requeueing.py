"""Jobs that a real Slurm interrupts. `benchmarks/slurm_interruptions.py` tries many more pairings."""

import re
import sys
from pathlib import Path

import pytest

import dstrain
from dstrain.api.prepare import prepare
from dstrain.config.loading import dump_config
from dstrain.data.cache.entry import Entry
from dstrain.inference.replicas import ROWS_AT_ONCE
from tests import tiny
from tests.cluster import faults, phases
from tests.cluster.processes import errors, losses, saved_steps
from tests.launching import train_here

TWO_NODES = ["--nodes", "2", "--gpus-per-node", "0", "--time", "60"]
ODD_VARIABLES = {"SQUEUE_STATES": "PENDING", "SQUEUE_USERS": "nobody", "SCANCEL_PARTITION": "urgent"}
CONTAINER = f"/usr/bin/env PATH=/absent {sys.executable} -m dstrain"


@pytest.fixture
def phased_config(make_config):
    """The run of `unbroken`, with a token cache of its own and a second source to tokenise."""
    config = make_config("run", "train.steps=6", phases.METHOD, "data.cache_dir=cache")
    Path("valid.jsonl").write_text("".join(Path(config.data.train[0].path).read_text().splitlines(True)[:3]))
    overrides = ["train.steps=6", phases.METHOD, "data.cache_dir=cache", "data.valid=valid.jsonl"]
    Path("config.yaml").write_text(dump_config(make_config("run", *overrides, "validation.samples=0")))
    return "config.yaml"


def check_finished(slurm, job, log, restarts, unbroken):
    ending = slurm.ending(job)
    assert (ending["JobState"], ending["Restarts"]) == ("COMPLETED", str(restarts)), log.read_text()
    assert losses("run") == pytest.approx(unbroken, rel=1e-4)
    assert Path("run/model/config.json").is_file()
    tokenised = Path("tokenised").read_text().split()
    assert tokenised.count("train") == 1 < tokenised.count("valid")  # a finished source is kept


def test_a_job_in_a_container_comes_back_from_warnings_a_preemption_and_a_kill(
    slurm, phased_config, unbroken
):
    planned = faults.schedule(
        ("tokenising valid", "hold", None), (2, "pause", 1), (4, "SIGKILL", 1), (4, "pause", 0)
    )
    flags = [*TWO_NODES, "--no-check", "--partition", "spare", "--signal-lead", "2", "--program", CONTAINER]
    job, log = slurm.submit(phased_config, *flags, **planned, **ODD_VARIABLES)
    Path(phased_config).write_text("the job has its own copy")

    slurm.wait_for_pause(job, log)
    slurm.ask("scancel", "--signal=USR2", job)  # to the ranks, as before a time limit
    slurm.wait_for_pause(job, log)
    slurm.preempt()
    slurm.wait_for_pause(job, log)
    slurm.ask("scancel", "--batch", "--signal=USR1", job)  # to the script's shell alone

    check_finished(slurm, job, log, 4, unbroken)
    said = log.read_text()
    causes = ["the time-limit signal", "a pre-emption", "the loss of a rank", "the time-limit signal"]
    assert re.findall(r"Requeueing job \d+ after (.*) \(", said) == causes
    assert re.findall(r"Saved step (\d) of 6 on (\w+)", said) == [("2", "SIGTERM"), ("4", "SIGUSR1")]
    assert sorted(path.suffix for path in log.parent.iterdir()) == [".log", ".sbatch", ".yaml"]


def test_under_the_users_own_script_the_ranks_requeue(slurm, phased_config, unbroken):
    planned = faults.schedule(("tokenising valid", "hold", None), (2, "pause", 1), ("exporting", "hold", 0))
    script = f"srun --kill-on-bad-exit=1 {sys.executable} -m dstrain train {phased_config}"
    options = ["--parsable", "-N2", "--partition=spare", "--open-mode=append", "--wrap", script]
    job = slurm.ask("sbatch", *options, DSTRAIN_SIGNAL_LEAD="2", **planned, **ODD_VARIABLES)
    log = Path(f"slurm-{job}.out")

    for _ in range(2):
        slurm.wait_for_pause(job, log)
        slurm.preempt()
    slurm.wait_for_pause(job, log)
    slurm.ask("scancel", "--signal=USR2", job)

    check_finished(slurm, job, log, 3, unbroken)
    assert not errors(log.read_text())


def test_generate_is_requeued_and_goes_on_to_the_same_answers(slurm, config):
    train_here(config)
    tiny.write_rows(Path("rows.jsonl"), tiny.make_rows(ROWS_AT_ONCE + 2))
    dstrain.generate("run", "rows.jsonl", "whole.jsonl", decoding={"steps": 1}, ranks=1)
    planned = faults.schedule((f"row {ROWS_AT_ONCE}", "hold", None), ("row 0", "raise", None))
    words = ["--", "generate", "run", "--input", "rows.jsonl", "--output", "out.jsonl", "--steps", "1"]
    job, log = slurm.submit("--gpus-per-node", "0", "--time", "60", *words, **planned)
    slurm.wait_for_pause(job, log)
    slurm.ask("scancel", "--signal=USR2", job)
    ending = slurm.ending(job)
    assert (ending["JobState"], ending["Restarts"]) == ("COMPLETED", "1"), log.read_text()
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


def test_prepare_spreads_over_nodes_and_goes_on_after_a_requeue(slurm, make_config):
    tiny.write_rows(Path("rows.jsonl"), [row | {"id": "x" * 4000} for row in tiny.make_rows(1000)])
    config = make_config("run", phases.METHOD, "data.train=rows.jsonl", "data.workers=1")
    Path("config.yaml").write_text(dump_config(config))
    planned = faults.schedule(("tokenising rows, shard 3", "hold", None))
    words = ["--signal-lead", "2", "--", "prepare", "config.yaml", "data.cache_dir=cache"]
    job, log = slurm.submit(*TWO_NODES, *words, **planned)
    slurm.wait_for_pause(job, log)
    slurm.ask("scancel", "--signal=USR2", job)
    ending = slurm.ending(job)
    assert (ending["JobState"], ending["Restarts"]) == ("COMPLETED", "1"), log.read_text()
    assert log.read_text().count("train: 1,000 examples") == 1
    ranks, shards = zip(*map(str.split, Path("shards").read_text().splitlines()), strict=True)
    assert set(ranks) == {"0", "1"}
    assert 10 < len(set(shards)) >= len(shards) - 2  # each rank lost at most the shard that it was making
    [entry] = Path("cache/tokens").iterdir()
    assert Entry(entry).manifest == prepare(config).spec.train.portions[0].entry.manifest


def test_scancel_saves_and_never_requeues(slurm, config):
    job, log = slurm.submit(config, *TWO_NODES, "--no-check", **faults.plan(2, "pause"))
    slurm.wait_for_pause(job, log)
    slurm.ask("scancel", job)
    ending = slurm.ending(job)
    assert (ending["JobState"], ending["Restarts"]) == ("CANCELLED", "0")
    assert saved_steps("run") == [2], log.read_text()


def scripted(slurm, name, code, *flags):
    """Submit a training job whose ranks run shell code, and return its id and its log."""
    Path(f"{name}.sh").write_text(code)
    Path("any.yaml").write_text(f"output: {name}\nmodel: {{name: any}}\ndata: {{train: any}}")
    words = ["--gpus-per-node", "0", "--time", "60", "--no-check", "--program", f"sh {name}.sh", *flags]
    return slurm.submit("any.yaml", *words, **ODD_VARIABLES)


def test_the_script_requeues_for_a_time_limit_or_a_lost_rank_and_for_nothing_else(slurm):
    first_start = '[ -n "$SLURM_RESTART_COUNT" ] && exit 0'
    unwarned = scripted(slurm, "unwarned", f"{first_start}; touch paused; sleep 600")
    slurm.wait_for_pause(*unwarned)
    slurm.reach_time_limit(unwarned[0])
    hung = scripted(slurm, "hung", 'exit "$DSTRAIN_LOST_RANK_EXIT_CODE"', "--max-retries", "2")
    warned = scripted(slurm, "warned", "exit 140", "--max-requeues", "1", "--setup", "set -eu")
    expected = {
        unwarned: ("COMPLETED", "1"),
        hung: ("FAILED", "2"),
        warned: ("FAILED", "1"),
        **{scripted(slurm, f"code-{code}", f"exit {code}"): ("FAILED", "0") for code in (1, 2, 143)},
    }
    for (job, log), (state, restarts) in expected.items():
        ending = slurm.ending(job)
        assert (ending["JobState"], ending["Restarts"]) == (state, restarts), log.read_text()
    assert "again after 2 retries" in errors(hung[1].read_text())[0]
    assert "has used its 1 requeues" in warned[1].read_text()


def test_a_job_that_is_cancelled_during_its_grace_time_stays_cancelled(slurm):
    saving = "trap 'touch paused; until [ -e saved ]; do sleep 0.1; done; exit 140' TERM"
    job, log = scripted(slurm, "run", f"{saving}; touch paused; sleep 600 & wait", "--partition", "spare")
    slurm.wait_for_pause(job, log)
    slurm.preempt()
    slurm.wait_for_pause(job, log)
    slurm.ask("scancel", job)
    Path("saved").touch()
    ending = slurm.ending(job)
    assert (ending["JobState"], ending["Restarts"]) == ("CANCELLED", "0"), log.read_text()


def test_failed_nodes_bring_a_job_back_only_so_often(slurm):
    code = '[ "$SLURM_PROCID" = 0 ] && touch paused; sleep 600'
    job, log = scripted(slurm, "run", code, "--nodes", "2", "--max-retries", "1")
    for node in ("n2", "n1"):  # the script runs on n1
        slurm.wait_for_pause(job, log)
        slurm.fail_node(node, job)
    ending = slurm.ending(job)
    assert (ending["JobState"], ending["Restarts"]) == ("FAILED", "2"), log.read_text()
    assert "lost a rank or a node again" in errors(log.read_text())[0]
