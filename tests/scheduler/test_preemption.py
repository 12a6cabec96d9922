"""The decision to requeue. `test_real_slurm.py` has the real thing."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from dstrain.distributed.identity import Identity
from dstrain.distributed.ranks import Ranks
from dstrain.distributed.signals import Signals
from dstrain.scheduler import preemption


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(preemption, "log", mock.Mock(warning=said.append))
    return said


def requeue_with(last_ranks_signals=(), state="RUNNING", scontrol='echo "$@" > requeued'):
    """What scontrol was asked, once two warned ranks have left."""
    for name, line in {"squeue": f"echo {state}", "scontrol": scontrol}.items():
        Path(name).write_text(f"#!/bin/sh\n{line}\n")
        Path(name).chmod(0o755)
    os.environ["PATH"] = str(Path.cwd())
    store = dist.HashStore()
    ranks = [Ranks(Identity(rank, 2, rank), store, Signals(), watchdog=None) for rank in range(2)]
    ranks[1].signals.received = {signal.SIGUSR2, *last_ranks_signals}
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(preemption.requeue, ranks))
    return Path("requeued").read_text().strip() if Path("requeued").exists() else None


def test_a_job_requeues_but_a_run_outside_slurm_does_not():
    assert requeue_with() is None
    os.environ["SLURM_JOB_ID"] = "7"
    assert requeue_with() == "requeue Incomplete 7"


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_that_reaches_any_rank_during_the_save_outranks_the_warning(stop):
    os.environ["SLURM_JOB_ID"] = "7"
    assert requeue_with([stop]) is None


@pytest.mark.parametrize("state", ["COMPLETING", "CANCELLED"])
def test_a_job_that_was_just_cancelled_stays_so(state):
    os.environ["SLURM_JOB_ID"] = "7"
    assert requeue_with(state=state) is None


def test_sigterm_requeues_in_a_grace_time_and_after_a_time_limit_that_cut_the_save_short():
    os.environ["SLURM_JOB_ID"] = "7"
    assert requeue_with([signal.SIGTERM], "RUNNING 2026-01-05T10:00:00 None") == "requeue Incomplete 7"
    assert requeue_with([signal.SIGTERM], "COMPLETING N/A TimeLimit") == "requeue 7"


def test_a_job_requeues_while_slurm_is_still_signalling_its_other_nodes():
    os.environ["SLURM_JOB_ID"] = "7"
    assert requeue_with([signal.SIGTERM], "SIGNALING N/A None") is None
    assert requeue_with([signal.SIGTERM], "SIGNALING 2026-01-05T10:00:00 None") == "requeue Incomplete 7"
    Path("requeued").unlink()
    assert requeue_with(state="SIGNALING N/A None") == "requeue Incomplete 7"


def test_requeues_are_bounded_by_default(warnings):
    os.environ.update(SLURM_JOB_ID="7", SLURM_RESTART_COUNT="20")
    assert requeue_with() is None
    assert warnings == ["Job 7 has used its 20 requeues. Submit it again to continue the run."]


def test_a_refusal_is_explained(warnings):
    os.environ["SLURM_JOB_ID"] = "7"
    requeue_with(scontrol="echo Only batch jobs are accepted >&2; exit 1")
    [warning] = warnings
    assert "Only batch jobs" in warning and "Submit it again" in warning


def test_the_lead_is_too_short_only_for_a_step_and_a_save_together(warnings):
    preemption.SignalLeadTime().warn_if_too_short(1e6, 1e6)
    os.environ["DSTRAIN_SIGNAL_LEAD"] = "60"
    lead = preemption.SignalLeadTime()
    lead.warn_if_too_short(40, 0)
    assert not warnings
    lead.warn_if_too_short(40, 30)
    lead.warn_if_too_short(40, 30)
    [warning] = warnings
    assert "70.0 s" in warning and "--signal-lead 140" in warning
