"""Ranks that mpiexec, torchrun or the deepspeed launcher start."""

import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cluster import faults
from tests.cluster.processes import ended, errors, losses, run, started
from tests.launching import DSTRAIN

BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(params=["mpiexec", "torchrun", "deepspeed"])
def launcher(request, network):
    """The words that start two ranks of the Python module that follows them."""
    rendezvous = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    Path("hostfile").write_text("localhost slots=2\n")
    words = {
        "mpiexec": ["-n", 2, sys.executable, "-m"],
        "torchrun": ["--nproc_per_node=2", *rendezvous, "--module"],
        "deepspeed": ["--hostfile=hostfile", "--no_ssh_check", *rendezvous, "--module"],
    }
    return [*network, BIN / request.param, *words[request.param]]


def run_bare_ranks(network, count, command, victim=None, **environment):
    """The surviving ranks' results under a launcher that, like plain srun, ends none of them."""
    environment |= {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(started([*network, *command], RANK=str(rank), **environment))
            for rank in range(count)
        ]
        return [ended(process) for rank, process in enumerate(ranks) if rank != victim]


def only_message(results):
    assert all(result.returncode for result in results)
    [message] = [message for result in results for message in errors(result.stderr)]
    return message


def test_two_ranks_train_as_one_does(launcher, config, unbroken):
    result = run([*launcher, "dstrain", "train", config])
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("2 x cpu") == 1
    assert result.stdout.splitlines().count(str(Path("run/model").absolute())) == 1
    assert losses("run") == pytest.approx(unbroken, rel=1e-4)


def test_a_rank_that_raises_ends_the_job_with_its_message(launcher):
    result = run([*launcher, "tests.cluster.faults", 2], **faults.plan("start", "raise"))
    assert only_message([result]) == "Error: Rank 1 failed."
    assert result.stderr.count("ValueError: a planted bug") == 1


def test_when_rank_0_is_killed_one_of_the_others_says_so(network):
    results = run_bare_ranks(network, 3, [*faults.COMMAND, 3], victim=0, **faults.plan("start", "SIGKILL", 0))
    assert "was killed" in only_message(results)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_freezes_in_the_final_wait_is_named(network, victim):
    results = run_bare_ranks(
        network, 2, [*faults.COMMAND, 2], victim, **faults.plan("end", "SIGSTOP", victim)
    )
    assert only_message(results).startswith(f"Error: Rank {victim} is gone")


def test_a_rank_that_is_stuck_before_the_first_step_ends_the_job(network, config):
    train = [*DSTRAIN, "train", config, "train.timeout_minutes=0.05"]
    results = run_bare_ranks(network, 2, train, **faults.plan("loading", "hang"))
    assert "Rank 0 has made no progress" in only_message(results)


def test_a_bad_config_is_reported_once(network, config):
    results = run_bare_ranks(network, 2, [*DSTRAIN, "train", config, "train.lrr=1"])
    assert [result.returncode for result in results] == [2, 2]
    assert "Unknown setting 'train.lrr'" in only_message(results)


def test_mpiexec_without_a_usable_library_says_so(network, config):
    command = [*network, BIN / "mpiexec", "-n", 2, *DSTRAIN, "train", config]
    result = run(command, MPI4PY_LIBMPI=str(Path("absent.so").absolute()))
    assert "mpi4py cannot load an MPI library" in only_message([result])
    assert result.returncode == 2 and "Traceback" not in result.stderr


def test_the_library_of_another_mpi_is_found_out(network, config):
    result = run([*network, *DSTRAIN, "train", config], OMPI_COMM_WORLD_SIZE="2")
    assert "the library of another MPI" in only_message([result])
