"""Jobs on a real Slurm of two nodes."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from dstrain.api.submit import submit_command
from dstrain.config.shipped import shipped_folder
from dstrain.scheduler.site import Site
from tests.cluster import faults
from tests.cluster.processes import errors, losses, saved_steps, wait_for
from tests.launching import DSTRAIN

TWO_NODES = ["--nodes", "2", "--gpus-per-node", "0", "--time", "60"]


def submit(slurm, *arguments, **environment):
    printed = slurm.ask(*DSTRAIN, "submit", *arguments, **environment)
    job, log = re.fullmatch(r"Submitted job (\d+)\nLog: (.*)", printed).groups()
    return job, Path(log)


def wait_for_pause(slurm, job, log):
    wait_for(lambda: Path("paused").exists() or slurm.is_over(job))
    assert Path("paused").exists(), log.read_text()
    Path("paused").unlink()


def python(code):
    """Flags that run this code in place of dstrain, with dstrain's arguments."""
    Path("program.py").write_text(code)
    return ["--program", f"{sys.executable} {Path('program.py').absolute()}"]


def test_a_warned_job_requeues_and_finishes_with_the_unbroken_losses(slurm, config, unbroken):
    second_pause = f"[ -z \"$SLURM_RESTART_COUNT\" ] || export TEST_FAULT='{json.dumps([4, 'pause', 0])}'"
    job, log = submit(slurm, config, *TWO_NODES, "--setup", second_pause, **faults.plan(2, "pause"))
    Path(config).write_text("the job has its own copy")

    wait_for_pause(slurm, job, log)
    slurm.ask("scancel", "--signal=USR2", job)  # to the ranks, as before a time limit
    wait_for_pause(slurm, job, log)
    slurm.ask("scancel", "--batch", "--signal=USR1", job)  # to the script's shell alone
    ending = slurm.ending(job)

    said = log.read_text()
    assert (ending["JobState"], ending["Restarts"], ending["NodeList"]) == ("COMPLETED", "2", "n[1-2]"), said
    assert re.findall(r"Saved step (\d) of 6 on (\w+)", said) == [("2", "SIGUSR2"), ("4", "SIGUSR1")]
    assert said.count("2 x cpu") == 3
    assert not errors(said)
    assert losses("run") == pytest.approx(unbroken, rel=1e-4)
    assert Path("run/model/config.json").is_file()


def test_scancel_saves_and_never_requeues(slurm, config):
    fault = faults.plan(2, "pause")
    job, log = submit(slurm, config, *TWO_NODES, "--no-check", **fault)
    wait_for_pause(slurm, job, log)
    slurm.ask("scancel", job)
    ending = slurm.ending(job)
    assert (ending["JobState"], ending["Restarts"]) == ("CANCELLED", "0")
    assert saved_steps("run") == [2], log.read_text()


def test_a_killed_rank_ends_the_job_with_one_message(slurm):
    program = ["--program", " ".join(faults.COMMAND)]
    job, log = submit(
        slurm, *TWO_NODES, *program, "--", "doctor", "--output", "2", **faults.plan("start", "SIGKILL")
    )
    ending = slurm.ending(job)
    assert (ending["JobState"], ending["Restarts"]) == ("FAILED", "0")
    [message] = errors(log.read_text())
    assert "Rank 0 lost contact with another rank" in message


def test_a_folder_that_is_local_to_each_node_is_found_out(slurm, config):
    output = slurm.node_local / "run"
    flags = [*TWO_NODES, "--no-check", "--log-dir", "logs"]
    training, training_log = submit(slurm, config, f"output={output}", *flags)
    doctor, doctor_log = submit(slurm, *flags, "--", "doctor", "--output", slurm.node_local)

    assert slurm.ending(training)["JobState"] == slurm.ending(doctor)["JobState"] == "FAILED"
    [message] = errors(training_log.read_text())
    assert f"Rank 1 does not see the folder {output}" in message
    assert re.search(r"all-reduce +ok +gloo, 2 ranks", doctor_log.read_text())
    assert re.search(r"folder +FAILED +Ranks 0-1: cannot see", doctor_log.read_text())
    assert not list(slurm.node_local.glob(".dstrain-doctor*"))


def test_srun_alone_makes_ranks_and_each_job_has_its_own_port(slurm):
    Path("who.py").write_text(
        "import os; from dstrain.distributed.identity import launched_identity as who\n"
        "print(who(), *map(os.environ.get, ['OMP_NUM_THREADS', 'MASTER_ADDR', 'MASTER_PORT']), flush=True)"
    )
    who = f"{sys.executable} who.py"
    script = f"{who}; srun -N1 -n1 {who}; srun --mpi=pmi2 {who}"
    jobs = [
        slurm.ask("sbatch", "--parsable", "-N2", "--ntasks-per-node=2", "--wrap", script) for _ in range(2)
    ]
    ports = set()
    for job in jobs:
        assert slurm.ending(job)["JobState"] == "COMPLETED"
        batch, one_task, *ranks = Path(f"slurm-{job}.out").read_text().splitlines()
        assert batch == one_task == "None None None None"
        [port] = {line.split()[-1] for line in ranks}
        assert sorted(ranks) == [
            f"Identity(rank={rank}, size=4, local_rank={rank % 2}) 1 127.0.0.1 {port}" for rank in range(4)
        ]
        ports.add(port)
    assert len(ports) == 2


def test_an_array_task_requeues_only_itself_and_only_so_often(slurm):
    program = python(
        "import os; from dstrain.scheduler import preemption\n"
        "task = os.environ['SLURM_ARRAY_TASK_ID']\n"
        "with open('starts', 'a') as starts: starts.write(task)\n"
        "if task == '1': preemption.requeue_job(preemption.job_id())"
    )
    job, log = submit(slurm, *program, "--sbatch=--array=0-1%1", "--", "recipes", DSTRAIN_MAX_REQUEUES="1")
    assert slurm.ending(f"{job}_1")["Restarts"] == "1"
    assert slurm.ending(f"{job}_0")["Restarts"] == "0"
    assert Path("starts").read_text() == "011"
    assert f"Job {job}_1 has used its 1 requeues" in log.read_text()


def test_users_text_stays_text_in_the_script(slurm, monkeypatch):
    text = """it's "a" $(touch pwned) `touch pwned` #1; 50%j {{command}} hetjob é"""
    Path(text).mkdir()
    monkeypatch.chdir(text)
    Path("echo.py").write_text("import json, os, sys; print(json.dumps([os.getcwd(), sys.argv[1:]]))")
    site = Site(job_name=text, sbatch=[f"--comment={text}\\"], program=f"{sys.executable} echo.py")
    words = ["generate", "--prompt", f"{text}\n#SBATCH --nodes=9\n"]
    Path("job.sbatch").write_text(submit_command(words, site=site, on_ranks=False, dry_run=True).script)
    Path("slurm-logs").mkdir()

    job = slurm.ask("sbatch", "--parsable", "job.sbatch")
    assert slurm.ending(job)["JobState"] == "COMPLETED"
    assert json.loads(Path(f"slurm-logs/{job}.log").read_text()) == [str(Path.cwd()), words]
    assert slurm.ask("squeue", "-h", "--states=all", f"--jobs={job}", "--format=%j|%k") == f"{text}|{text}\\"
    assert not Path("pwned").exists()


def test_tasks_get_their_cpus_a_local_triton_cache_and_the_set_up(slurm):
    program = python(
        "import os; print(*map(os.environ.get, ['SLURM_CPUS_PER_TASK', 'SITE', 'TRITON_CACHE_DIR']))"
    )
    flags = [*program, "--cpus-per-task", "3", "--partition", "main"]
    job, log = submit(slurm, *flags, "--setup", "export SITE=ours", "--", "recipes", SBATCH_PARTITION="other")
    broken, broken_log = submit(slurm, *flags, "--setup", "no-such-module load", "--", "recipes")

    assert slurm.ending(job)["JobState"] == "COMPLETED"
    assert log.read_text().startswith("3 ours /tmp/dstrain-triton-")
    assert log.with_suffix(".sbatch").read_text().startswith("#!/bin/bash")
    assert slurm.ending(broken)["JobState"] == "FAILED"
    assert errors(broken_log.read_text()) == ["Error: the job script failed at: no-such-module load"]


def test_slurms_refusal_is_one_message(slurm):
    result = slurm.run(*DSTRAIN, "submit", "--partition", "absent", "--", "recipes")
    assert result.returncode == 2
    [message] = result.stderr.splitlines()
    assert "Slurm did not take the job" in message and "absent" in message
    assert not list(Path("slurm-logs").iterdir())


def test_the_script_for_sbatch_by_hand_starts_dstrain_on_every_task(slurm):
    script = (shipped_folder("slurm") / "by-hand.sbatch").read_text()
    Path("job.sbatch").write_text(script.replace("#SBATCH --gpus-per-node=8\n", ""))
    Path("dstrain").write_text('#!/bin/sh\necho "$SLURM_PROCID $SLURM_CPUS_PER_TASK $*"')
    Path("dstrain").chmod(0o755)
    command = ["sbatch", "--parsable", "--ntasks-per-node=1", "job.sbatch", "a.yaml", "train.lr=1"]
    job = slurm.ask(*command, PATH=f"{Path.cwd()}:{os.environ['PATH']}")
    assert slurm.ending(job)["JobState"] == "COMPLETED"
    said = Path(f"slurm-{job}.out").read_text()
    assert sorted(said.splitlines()) == [f"{rank} 4 train a.yaml train.lr=1" for rank in range(2)]
