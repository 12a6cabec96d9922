"""What `submit` makes of a user's own Slurm options, and of a cluster's limits on arrays."""

import os
import re
from pathlib import Path

import pytest

from dstrain.api.submit import submit, submit_command
from dstrain.api.train import train_experts
from dstrain.errors import UserError
from dstrain.scheduler.site import Site
from tests import tiny
from tests.experts.samples import ANIMALS, NUMBERS, fill_here, library_config, rows_of

RUN = {"output": "run", "model": {"name": "any"}, "data": {"train": "any"}}
LIBRARY = {**RUN, "experts": {"only": list("abcdefghij")}}


def script_for(config=RUN, **site):
    return submit(config, site=Site.parse(site), check=False, dry_run=True).script


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ({"nodes": 2, "sbatch": "--gpus=3"}, "does not divide among 2 nodes"),
        ({"sbatch": "--gpus-per-socket=2"}, "needs --sbatch=--sockets-per-node"),
        ({"sbatch": ["--gres=gpu:2", "--ntasks=4"]}, "more tasks than its 2 GPUs"),
        ({"sbatch": "--ntasks-per-gpu=2"}, "each GPU takes one rank"),
        ({"srun": "--export=NONE"}, "hide the script's variables"),
        ({"sbatch": "-o log"}, "Choose its folder with --log-dir"),
    ],
)
def test_options_that_cannot_work_are_refused(site, message):
    with pytest.raises(UserError, match=message):
        script_for(**site)


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ({"gpus_per_node": 2, "sbatch": "--gres=gpu:8"}, "8 GPUs, but it has tasks for only 2"),
        ({"sbatch": "--gpus-per-task=2"}, "2 GPUs, but it has tasks for only 1"),
        ({"sbatch": "--exclusive"}, "takes all of a node's GPUs"),
        ({"sbatch": "--no-requeue"}, "ends at its time limit"),
        ({"sbatch": "--signal=TERM@60"}, "Only USR1 and USR2"),
    ],
)
def test_options_that_waste_a_job_get_a_warning(messages, site, message):
    script_for(**site)
    assert message in messages()


def test_the_users_own_time_and_nodes_count_in_what_is_derived_from_them():
    script = script_for(sbatch=["-t 4", "-N2", "--gpus=8"])
    for option in ("--signal=USR2@60", "--nodes=2", "--ntasks-per-node=4", "--gpus-per-node=4"):
        assert f"#SBATCH {option}\n" in script


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        ("--gres=gpu:a100:8,tmp:10", "--gres=gpu:a100:1,tmp:10"),
        ("--gres=gpu:a100", "--gres=gpu:a100"),
        ("-G16", "--gpus=1"),
    ],
)
def test_a_command_of_one_process_asks_for_one_gpu_in_the_sites_form(asked, sent):
    site = Site(nodes=2, sbatch=[asked])
    script = submit_command(["export", "run", "out"], site=site, on_ranks=False, dry_run=True).script
    assert re.findall(r"#SBATCH (--g.*)", script) == [sent]


def cluster_with(config, most_jobs):
    """Fake an scontrol that prints `config`, and an sbatch that refuses more than `most_jobs` tasks."""
    refusal = "echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1"
    programs = {
        "scontrol": f"echo '{config}'",
        "sbatch": "for word; do case $word in --array=0-*)\n"
        f"[ ${{word#*0-}} -lt {most_jobs} ] || {{ {refusal}; }}\nesac; done; echo 42",
    }
    for name, code in programs.items():
        Path(name).write_text(f"#!/bin/sh\n{code}\n")
        Path(name).chmod(0o755)
    os.environ["PATH"] = f"{Path.cwd()}:{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("config", "most_jobs", "array", "stride"),
    [
        ("MaxArraySize = 1001", 99, ["0-9"], []),
        ("MaxArraySize = 1001\nSchedulerParameters = bf_continue,max_array_tasks=4", 99, ["0-3"], ["4"]),
        ("MaxArraySize = 1001", 3, ["0-1"], ["2"]),
        ("MaxArraySize = 0", 99, [], []),
    ],
)
def test_an_array_fits_the_clusters_limits(config, most_jobs, array, stride):
    cluster_with(config, most_jobs)
    script = submit(LIBRARY, site=Site(), check=False).script
    assert re.findall(r"#SBATCH --array=(.*)", script) == array
    assert re.findall(r"--stride (\d+)", script) == stride
    assert ("--index" in script) == bool(array)


def test_a_librarys_array_is_not_the_users_to_size():
    with pytest.raises(UserError, match="sizes a library's array itself"):
        script_for(LIBRARY, sbatch="--array=0-3")
    with pytest.raises(UserError, match="needs an --index"):
        train_experts(LIBRARY, stride=2)


def test_an_expert_whose_rows_changed_is_not_taken_for_finished(lm, embedder):
    rows = tiny.write_rows(Path("rows.jsonl").absolute(), rows_of(ANIMALS, NUMBERS))
    config = library_config("library", lm("t5"), rows, embedder)
    fill_here(config)
    options = {"site": Site(gpus_per_node=0), "dry_run": True}
    assert submit(config, **options).script == ""

    tiny.write_rows(rows, rows_of(ANIMALS, NUMBERS)[:-1])
    with pytest.raises(UserError, match=f"(?s){NUMBERS}.*--accept-changes"):
        submit(config, **options)
    script = submit(config, accept_changes=True, **options).script
    assert "#SBATCH --array=0-0\n" in script and NUMBERS in script and ANIMALS not in script
