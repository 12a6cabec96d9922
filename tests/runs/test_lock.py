import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import dstrain
from dstrain.runs import lock
from dstrain.runs.folder import RunFolder
from tests.launching import train_here


@pytest.fixture(autouse=True)
def _quick_heartbeat(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 600)  # only a test that needs silence waits for it


def leave_claim(locks, **holder):
    (locks / "000001.json").write_text(
        json.dumps(lock.Holder.this_process("old")._replace(**holder)._asdict())
    )


def can_claim(locks):
    try:
        with lock.run_lock(locks, "new", on_loss=pytest.fail):
            return True
    except dstrain.UserError:
        return False


def test_a_second_live_job_is_refused_until_the_first_ends(make_config, tmp_path):
    folder = RunFolder(tmp_path)
    folder.create()
    with lock.run_lock(folder.locks, "first", on_loss=pytest.fail):
        assert dstrain.status(tmp_path).state == "running"
        with pytest.raises(dstrain.UserError, match=f"in use by process {os.getpid()}"):
            train_here(make_config(tmp_path))
    assert train_here(make_config(tmp_path)).finished


def test_a_dead_process_is_not_in_the_way(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        leave_claim(tmp_path, pid=ended.pid)
    assert can_claim(tmp_path)


def test_nor_is_one_whose_id_another_process_now_has(tmp_path):
    leave_claim(tmp_path, started=-100.0)
    assert can_claim(tmp_path)


def test_nor_is_this_job_before_its_requeue(tmp_path, monkeypatch):
    leave_claim(tmp_path, host="another-node", job="77", restart=0)
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert can_claim(tmp_path)


def test_on_another_node_a_heartbeat_means_alive(tmp_path):
    with lock.run_lock(tmp_path, "old", on_loss=pytest.fail):
        leave_claim(tmp_path, host="another-node")
        assert not can_claim(tmp_path)


def test_on_another_node_silence_means_dead(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.2)
    leave_claim(tmp_path, host="another-node")
    assert can_claim(tmp_path)


def test_a_job_that_was_taken_for_dead_gives_way(tmp_path):
    lost = threading.Event()
    with lock.run_lock(tmp_path, "old", on_loss=lambda message: lost.set()):
        (tmp_path / "000002.json").write_text("")
        assert lost.wait(60)


def test_of_jobs_that_start_together_one_wins(tmp_path):
    with ExitStack() as held, ThreadPoolExecutor(8) as pool:
        claims = [
            pool.submit(held.enter_context, lock.run_lock(tmp_path, str(job), pytest.fail))
            for job in range(8)
        ]
        assert sorted(type(claim.exception()).__name__ for claim in claims) == [
            "NoneType",
            *["RunLocked"] * 7,
        ]
