"""Jobs on a real Slurm of two nodes. `test_requeueing.py` interrupts them."""

import json
import re
import sys
from pathlib import Path

import pytest

from dstrain.api.submit import submit_command
from dstrain.config.shipped import shipped_folder
from dstrain.scheduler.site import Site
from tests.cluster import faults
from tests.cluster.processes import errors
from tests.launching import DSTRAIN

TWO_NODES = ["--nodes", "2", "--gpus-per-node", "0", "--time", "60"]


def python(code):
    """Flags that run this code in place of dstrain, with dstrain's arguments."""
    Path("program.py").write_text(code)
    return ["--program", f"{sys.executable} {Path('program.py').absolute()}"]


def test_a_killed_rank_ends_a_job_that_cannot_resume_with_one_message(slurm):
    """Rank 0 may notice the loss before Slurm's SIGTERM arrives, or after. Each job has one of the orders."""
    words = [*TWO_NODES, "--program", " ".join(faults.COMMAND), "--", "doctor", "--output", "2"]
    noticed = slurm.submit("--srun=--kill-on-bad-exit=0", *words, **faults.plan("start", "SIGKILL"))
    stopped = slurm.submit(*words, **faults.plan("end", "SIGKILL"))  # no collective is left to fail
    for job, log in (noticed, stopped):
        ending, said = slurm.ending(job), log.read_text()
        assert (ending["JobState"], ending["Restarts"]) == ("FAILED", "0"), said
        assert len(re.findall("lost contact|Stopped by SIGTERM", said)) == 1, said
        assert f"Job {job} does not requeue itself after the loss of a rank." in said
    [message] = errors(noticed[1].read_text())
    assert "Rank 0 lost contact with another rank" in message


def test_a_folder_that_is_local_to_each_node_is_found_out(slurm, config):
    output = slurm.node_local / "run"
    flags = [*TWO_NODES, "--no-check", "--log-dir", "logs"]
    training, training_log = slurm.submit(config, f"output={output}", *flags)
    doctor, doctor_log = slurm.submit(*flags, "--", "doctor", "--output", slurm.node_local)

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
    script = f"{who}; srun --quiet -N1 -n1 {who}; srun --quiet --mpi=pmi2 {who}"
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


@pytest.mark.parametrize(
    "placing", ["--distribution=arbitrary --nodelist=n2,n1,n2", "-n3 --distribution=cyclic"]
)
def test_rank_0_is_where_the_others_look_for_it_under_any_distribution(slurm, placing):
    Path("who.py").write_text(
        "import os; from dstrain.distributed.identity import launched_identity as who\n"
        "from dstrain.distributed.slurm import first_node\n"
        "print(who().rank, os.environ['SLURMD_NODENAME'] == first_node(os.environ['SLURM_STEP_NODELIST']))"
    )
    script = f"srun {placing} {sys.executable} who.py"
    job = slurm.ask("sbatch", "--parsable", "-N2", "--exclusive", "--wrap", script)
    slurm.ending(job)
    on_first_node = dict(map(str.split, Path(f"slurm-{job}.out").read_text().splitlines()))
    assert sorted(on_first_node) == ["0", "1", "2"] and on_first_node["0"] == "True"


def test_each_gpu_gets_a_rank_and_its_cores_however_it_was_asked_for(slurm):
    Path("show").write_text('#!/bin/sh\necho "$SLURMD_NODENAME $SLURM_GPUS_ON_NODE $SLURM_CPUS_PER_TASK"')
    requests = [
        (["--gres=gpu:2"], {}),
        (["--gres=gpu:fake:2", "--cpus-per-gpu=4"], {}),
        (["-G4"], {}),
        (["--gpus=fake:4", "--ntasks-per-gpu=1"], {}),
        (["--gpus-per-task=1", "--ntasks=4"], {}),
        (["--gpus-per-socket=2", "--sockets-per-node=1"], {}),
        ([], {"SBATCH_GRES": "gpu:2"}),
    ]
    flags = ["--nodes", "2", "--program", "sh show"]
    jobs = [
        slurm.submit(*flags, *(f"--sbatch={option}" for option in options), "--", "doctor", **variables)
        for options, variables in requests
    ]
    for (job, log), request in zip(jobs, requests, strict=True):
        assert slurm.ending(job)["JobState"] == "COMPLETED", request
        assert sorted(log.read_text().splitlines()) == ["n1 2 4", "n1 2 4", "n2 2 4", "n2 2 4"], request


def test_a_job_with_fewer_ranks_than_gpus_says_so(slurm):
    code = "from dstrain.distributed import slurm; slurm.warn_if_idle(2)"
    job = slurm.ask("sbatch", "--parsable", "-N2", "--gres=gpu:2", "--wrap", f"{sys.executable} -c '{code}'")
    slurm.ending(job)
    assert "gave this job 4 GPUs, but it has ranks for only 2" in Path(f"slurm-{job}.out").read_text()


def test_odd_sbatch_variables_change_nothing_and_export_none_keeps_the_caches(slurm):
    odd = {"ARRAY_INX": "0-1", "ERROR": "/dev/null", "NO_REQUEUE": "1", "WAIT": "1", "GRES": "gpu:9"}
    variables = {f"SBATCH_{name}": value for name, value in {**odd, "EXPORT": "NONE"}.items()}
    variables |= {"HF_HOME": "/it's here", "DSTRAIN_CACHE": "/cache", "HF_TOKEN": "secret", "OTHER": "x"}
    program = python(
        "import os, sys\n"
        "print([os.environ.get(name) for name in ('HF_HOME', 'DSTRAIN_CACHE', 'OTHER')], file=sys.stderr)"
    )
    job, log = slurm.submit(*program, "--gpus-per-node", "0", "--", "recipes", **variables)
    ending = slurm.ending(job)
    assert (ending["JobState"], ending["Requeue"], ending.get("ArrayTaskId")) == ("COMPLETED", "1", None)
    assert log.read_text().splitlines()[-1] == repr(["/it's here", "/cache", None])
    assert "secret" not in log.with_suffix(".sbatch").read_text()


def test_an_array_task_requeues_only_itself_and_only_so_often(slurm):
    program = python(
        "import os; from dstrain.scheduler import preemption\n"
        "task = os.environ['SLURM_ARRAY_TASK_ID']\n"
        "with open('starts', 'a') as starts: starts.write(task)\n"
        "if task == '1': preemption.requeue_job(preemption.job_id())"
    )
    job, log = slurm.submit(*program, "--sbatch=--array=0-1%1", "--", "recipes", DSTRAIN_MAX_REQUEUES="1")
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
    job, log = slurm.submit(*flags, "--setup", "export SITE=ours", "--", "recipes", SBATCH_PARTITION="other")
    broken, broken_log = slurm.submit(*flags, "--setup", "no-such-module load", "--", "recipes")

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
    setup = f"export PATH={Path.cwd()}:$PATH\n# Load modules"
    script = script.replace("#SBATCH --gpus-per-node=8\n", "").replace("# Load modules", setup)
    Path("job.sbatch").write_text(script)
    Path("dstrain").write_text('#!/bin/sh\necho "$SLURM_PROCID $SLURM_CPUS_PER_TASK $DSTRAIN_SIGNAL_LEAD $*"')
    Path("dstrain").chmod(0o755)
    options = ["--parsable", "--ntasks-per-node=1", "--export=NONE"]
    job = slurm.ask("sbatch", *options, "job.sbatch", "a.yaml", "train.lr=1")
    assert slurm.ending(job)["JobState"] == "COMPLETED"
    said = Path(f"slurm-{job}.out").read_text()
    assert sorted(said.splitlines()[-2:]) == [f"{rank} 4 300 train a.yaml train.lr=1" for rank in range(2)]
