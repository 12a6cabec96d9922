"""Ranks that dstrain starts itself."""

import ipaddress
import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.cluster import faults
from tests.cluster.processes import (
    ended,
    errors,
    losses,
    run,
    saved_steps,
    started,
    wait_for,
    wait_for_pause,
)
from tests.launching import DSTRAIN

ADD_UP = [*faults.COMMAND, 2]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_kind_of_signal_saves_one_step_on_all_ranks(config, unbroken):
    train = [*DSTRAIN, "train", config, "--ranks", 2]

    warned = run(train, **faults.plan(2, "SIGUSR1"), DSTRAIN_SIGNAL_LEAD="0.0001")  # only rank 1 gets it
    assert (warned.returncode, saved_steps("run")) == (128 + signal.SIGUSR1, [2]), warned.stderr
    assert warned.stderr.count("Warning: A step and a save take") == 1

    with started(train, **faults.plan(3, "pause")) as process:
        wait_for_pause(process)
        process.terminate()
        terminated = ended(process)
    assert (terminated.returncode, saved_steps("run")) == (128 + signal.SIGTERM, [2, 3]), terminated.stderr

    with started(train, **faults.plan(5, "pause")) as process:
        wait_for_pause(process)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does on Ctrl-C
        interrupted = ended(process)
    assert (interrupted.returncode, saved_steps("run")) == (128 + signal.SIGINT, [3, 5]), interrupted.stderr
    assert "Saved step 5 of 6 on SIGINT" in interrupted.stderr
    assert "Warning" not in interrupted.stderr and "Traceback" not in interrupted.stderr

    assert losses("run") == pytest.approx(unbroken[:5], rel=1e-4)


def test_a_rank_that_is_stuck_in_a_step_ends_the_job(config):
    result = run(
        [*DSTRAIN, "train", config, "train.timeout_minutes=0.05", "--ranks", 2], **faults.plan(2, "hang")
    )
    [message] = errors(result.stderr)
    assert result.returncode == 1
    assert "no progress for" in message and "logs/hang-rank-" in message
    waiting, stuck = (Path(f"run/logs/hang-rank-{rank}.txt").read_text() for rank in (0, 1))
    assert "in reach" in stuck and "in reach" not in waiting and "in take_step" in waiting
    assert json.loads(Path("run/logs/hang-rank-0.gloo.json").read_text())["entries"]


def test_a_rank_that_raises_is_the_one_that_is_heard():
    result = run(ADD_UP, **faults.plan("start", "raise"))
    assert (result.returncode, errors(result.stderr)) == (1, ["Error: Rank 1 failed."])
    assert result.stderr.count("Traceback") == 1
    assert result.stderr.endswith("ValueError: a planted bug\n")


def test_a_killed_rank_is_named():
    result = run(ADD_UP, **faults.plan("start", "SIGKILL"))
    [message] = result.stderr.splitlines()
    assert result.returncode == 1
    assert message.startswith("Error: Rank 1 was killed by SIGKILL.")


def test_ranks_listen_on_loopback_only_and_die_with_their_parent():
    os.environ.pop("GLOO_SOCKET_IFNAME")
    with started(ADD_UP, **faults.plan("end", "pause")) as process:
        wait_for_pause(process)
        ranks = psutil.Process(process.pid).children()
        sockets = [socket for rank in ranks for socket in rank.net_connections()]
        listening = [socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN]
        assert len(ranks) == 2 and listening
        assert all(ipaddress.ip_address(address).is_loopback for address in listening)
        process.kill()
        wait_for(lambda: all(map(is_gone, ranks)))


def test_a_warning_during_start_up_is_kept_for_the_job():
    with started(ADD_UP) as process:
        wait_for(psutil.Process(process.pid).children)
        process.send_signal(signal.SIGUSR2)
        result = ended(process)
    assert json.loads(result.stdout) == {"total": 3, "signals": [[signal.SIGUSR2]] * 2}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_during_start_up_acts_at_once_and_quietly(config, stop):
    with started([*DSTRAIN, "train", config, "--ranks", 2]) as process:
        wait_for(psutil.Process(process.pid).children)
        os.killpg(process.pid, stop)
        result = ended(process)
    assert (result.returncode, result.stderr) == (128 + stop, f"Stopped by {stop.name}.\n")
