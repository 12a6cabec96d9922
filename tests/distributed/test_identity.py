import os
import socket

import pytest

from dstrain.distributed import slurm
from dstrain.distributed.identity import Identity, launched_identity, without_launcher_arguments
from dstrain.errors import DstrainError

BATCH = {"SLURM_JOB_ID": "77", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"}
STEP = {
    **BATCH,
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_GTIDS": "4,5,6,7",
    "SLURM_CPUS_ON_NODE": "32",
}


@pytest.fixture(autouse=True)
def _node_of_64_cores_whose_names_resolve(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments: [])
    monkeypatch.setattr(slurm, "own_cores", lambda: set(range(64)))


@pytest.mark.parametrize(
    "environment",
    [
        {},
        BATCH,
        {**STEP, "SLURM_STEP_NUM_TASKS": "1"},
        {**STEP, "SLURM_STEP_ID": str(0xFFFFFFFA)},
        {"PMI_SIZE": "1"},
    ],
    ids=["nothing", "batch script", "one task", "salloc's shell", "mpiexec -n 1"],
)
def test_these_are_not_launchers(environment):
    os.environ.update(environment)
    assert launched_identity() is None


def test_srun_gives_the_rank_the_meeting_place_and_a_share_of_the_cores():
    os.environ.update(STEP)
    assert launched_identity() == Identity(rank=5, size=8, local_rank=1)
    assert (os.environ["MASTER_ADDR"], os.environ["OMP_NUM_THREADS"]) == ("gpu07", "8")


def test_the_users_own_choices_stand():
    chosen = {"MASTER_ADDR": "gpu07-ib", "MASTER_PORT": "1234", "OMP_NUM_THREADS": "3"}
    os.environ.update(STEP, **chosen)
    launched_identity()
    assert chosen.items() <= os.environ.items()


def test_torchrun_under_srun_decides():
    os.environ.update(STEP, RANK="9", WORLD_SIZE="16", LOCAL_RANK="1", MASTER_ADDR="gpu07", MASTER_PORT="1")
    assert launched_identity() == Identity(rank=9, size=16, local_rank=1)


def test_neighbouring_jobs_and_steps_have_different_ports():
    ports = set()
    for job in range(41_999_900, 42_000_100):
        for step in range(5):
            os.environ.update(STEP, SLURM_JOB_ID=str(job), SLURM_STEP_ID=str(step))
            ports.add(slurm.discover().port)
    assert len(ports) == 1000
    assert min(ports) > 1024 and max(ports) < 32768


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a1,b2", "a1"), ("gpu[07-09,12],fat1", "gpu07"), ("r[1,3]n[004-9]-ib", "r1n004-ib")],
)
def test_the_first_node(nodes, first):
    assert slurm.first_node(nodes) == first


def test_a_node_without_an_address_gets_advice(monkeypatch, tmp_path):
    def unknown(*arguments):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    os.environ.update(STEP, PATH=str(tmp_path))
    with pytest.raises(DstrainError, match=r"gpu07 .* Set MASTER_ADDR"):
        launched_identity()


def test_only_the_launchers_own_argument_is_dropped():
    assert without_launcher_arguments(["--local_rank=3", "train", "a"]) == ["train", "a"]
    words = ["generate", "--prompt", "--local_rank=3"]
    assert without_launcher_arguments(words) == words
