"""`dstrain submit` up to sbatch. `test_real_slurm.py` runs the scripts."""

import math
import os
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import dstrain
from dstrain.cli import app
from dstrain.config.loading import load_config
from dstrain.errors import UserError
from dstrain.scheduler.site import Site
from tests.launching import train_here


def submit(*arguments):
    return CliRunner().invoke(app, ["submit", *map(str, arguments)], catch_exceptions=False)


def directives(script):
    return {line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH ")}


@pytest.fixture
def sbatch():
    """A fake, which leaves its environment in the file that this returns."""
    Path("sbatch").write_text("#!/bin/sh\nenv > queued; echo 'Welcome!'; echo '42;west'\n")
    Path("sbatch").chmod(0o755)
    os.environ["PATH"] = f"{Path.cwd()}:{os.environ['PATH']}"
    return Path("queued")


def test_a_dry_run_prints_the_script_and_writes_nothing(config):
    flags = (
        "--nodes 8 --gpus-per-node 4 --gpu-type a100 --time 2-0 --partition p --account a --qos q --mem 9G"
    )
    script = submit(config, "train.lr=0.5", *flags.split(), "--constraint", "x|y", "--dry-run").stdout
    assert directives(script) >= {
        *("--nodes=8", "--ntasks-per-node=4", "--gpus-per-node=a100:4", "--cpus-per-task=4", "--mem=9G"),
        *("--time=2-0", "--partition=p", "--account=a", "--qos=q", '--constraint="x|y"', "--job-name=run"),
        *("--signal=USR2@300", "--requeue", "--open-mode=append", f"--output={Path.cwd()}/run/slurm/%j.log"),
    }
    assert "srun --cpus-per-task=4 --kill-on-bad-exit=1" in script
    assert "CUDA_VISIBLE_DEVICES" not in script
    frozen = yaml.safe_load(script.split("END_OF_CONFIG")[1].partition("\n")[2])
    assert load_config(frozen) == load_config(config, ["train.lr=0.5"]).anchored()
    assert list(Path().iterdir()) == [Path(config)]


def memory_requests(config, *flags):
    return [
        line for line in directives(submit(config, *flags, "--dry-run").stdout) if line.startswith("--mem")
    ]


def test_a_job_asks_for_the_host_memory_of_its_plan_unless_the_user_asks(config, monkeypatch):
    planned = dstrain.plan(config, site=Site(gpus_per_node=8)).host_bytes_per_node / 2**30
    assert memory_requests(config, "--gpus-per-node", 8) == [f"--mem={math.ceil(1.25 * planned)}G"]
    assert memory_requests(config, "--sbatch=--mem-per-gpu=9G") == ["--mem-per-gpu=9G"]
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "2G")
    assert memory_requests(config) == []


def test_a_cluster_that_refuses_the_planned_memory_gets_the_job_without_it(config, sbatch, messages):
    refusal = 'case "$*" in *--mem=*) echo "Memory specification can not be satisfied" >&2; exit 1;; esac'
    Path("sbatch").write_text(f"#!/bin/sh\n{refusal}\necho 42\n")
    submit(config)
    assert "--mem" not in Path("run/slurm/42.sbatch").read_text() and "Slurm refused --mem=" in messages()
    with pytest.raises(UserError, match="can not be satisfied"):
        submit(config, "--mem", "9G")


def test_a_job_on_cpus_asks_for_no_gpu(config):
    script = submit(config, "--gpus-per-node", 0, "--tasks-per-node", 3, "--dry-run", "--no-check").stdout
    assert "--ntasks-per-node=3" in directives(script)
    assert "--gpus" not in script
    assert "export CUDA_VISIBLE_DEVICES=\n" in script


@pytest.mark.parametrize("gpus", [0, 4])
def test_a_sites_own_form_of_gpu_request_replaces_the_usual_one(config, gpus):
    script = submit(
        config, "--gpus-per-node", gpus, "--sbatch=--gres=gpu:4", "--dry-run", "--no-check"
    ).stdout
    assert "--gres=gpu:4" in directives(script)
    assert "--gpus" not in script
    assert "CUDA_VISIBLE_DEVICES" not in script


def test_train_after_the_dashes_is_the_same_job(config):
    words, flags = [config, "train.lr=0.5", "--accept-changes"], ["--dry-run", "--no-check"]
    script = submit(*flags, *words).stdout
    assert 'train --accept-changes "$config"' in script
    assert submit(*flags, "--", "dstrain", "train", *words).stdout == script


def test_a_command_without_ranks_gets_one_task_and_no_warning_signal():
    flags = ["--nodes", 2, "--gpus-per-node", 8, "--dry-run", "--"]
    export, doctor = submit(*flags, "export", "my run", "out").stdout, submit(*flags, "doctor").stdout
    assert directives(export) >= {"--nodes=1", "--ntasks-per-node=1", "--gpus-per-node=1"}
    assert directives(doctor) >= {"--nodes=2", "--ntasks-per-node=8", "--gpus-per-node=8"}
    assert "dstrain export 'my run' out &" in export
    assert "#SBATCH --signal" not in export


def test_the_job_id_and_the_log_are_printed(config, sbatch):
    os.environ.update(SLURM_JOB_ID="1", SLURM_CPU_BIND="mask", SLURM_CONF="kept")
    assert submit(config).stdout == f"Submitted job 42\nLog: {Path.cwd()}/run/slurm/42.log\n"
    assert [path.name for path in Path("run/slurm").iterdir()] == ["42.sbatch"]
    assert [line for line in sbatch.read_text().splitlines() if line.startswith("SLURM_")] == [
        "SLURM_CONF=kept"
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lrr=1", "Unknown setting"),
        ("data.train=absent.jsonl", r"absent\.jsonl does not exist"),
        ("data.train=bad.jsonl", r"bad\.jsonl, line 2: .*not valid JSON"),
        ("model.name=./absent", r"model folder \S*absent does not exist"),
        ("deepspeed=zero2", "neither a file nor a shipped config"),
        ("method.length_wait=1", "length_weight"),
    ],
)
def test_a_run_that_would_fail_is_not_queued(config, sbatch, override, message):
    Path("bad.jsonl").write_text('{"prompt": "eins", "response": "one"}\n{"prompt": \n')
    with pytest.raises(UserError, match=message):
        submit(config, override)
    assert not sbatch.exists()


def test_a_change_that_the_run_would_refuse_is_refused_before_the_queue(config, sbatch):
    train_here(config, "train.stop_after=1")
    with pytest.raises(UserError, match=r"train\.lr: 0\.01 -> 0\.5"):
        submit(config, "train.lr=0.5")
    assert not sbatch.exists()
    assert submit(config, "train.lr=0.5", "--accept-changes").exit_code == submit(config).exit_code == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "either a CONFIG"),
        (["config.yaml", "--", "doctor"], "either a CONFIG"),
        (["--", "evalute"], "Did you mean 'evaluate'"),
        (["--", "doctor", "--ranks", "2"], "leave --ranks out"),
        (["--", "doctor"], "There is no sbatch"),
    ],
)
def test_mistakes_in_the_command(words, message):
    os.environ["PATH"] = str(Path.cwd())
    with pytest.raises(UserError, match=message):
        submit(*words)


def test_the_queued_commands_own_words_are_checked(sbatch):
    result = submit("--", "export", "run", "out", "--stepp", 3)
    assert result.exit_code == 2 and "--stepp" in result.stderr
    assert not sbatch.exists()
