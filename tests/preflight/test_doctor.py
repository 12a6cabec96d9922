import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from dstrain.api.doctor import doctor
from dstrain.preflight.machine import check_kernel
from tests.cluster.processes import run
from tests.launching import DSTRAIN


def test_two_local_ranks_are_healthy_and_say_what_a_cpu_cannot_check():
    result = run([*DSTRAIN, "doctor", "--ranks", 2, "--output", "runs/not-yet", "--json"])
    report = json.loads(result.stdout)
    findings = {finding["topic"]: finding for finding in report["findings"]}
    assert (result.returncode, report["healthy"]) == (0, True)
    assert {topic: finding["passed"] for topic, finding in findings.items()} == {
        **dict.fromkeys(["versions", "devices", "deepspeed", "all-reduce", "folder"], True),
        "kernels": None,
    }
    assert f"torch {torch.__version__}" in findings["versions"]["detail"]
    assert "GB/s" in findings["all-reduce"]["detail"]
    assert not list(Path().iterdir())


def test_a_folder_that_cannot_be_written_fails():
    Path("file").touch()
    result = run([*DSTRAIN, "doctor", "--output", "file/run"])
    assert result.returncode == 1
    assert f"FAILED       Rank 0: cannot write to {Path.cwd()}/file" in result.stdout


def test_a_kernel_that_fails_on_some_ranks_is_reported_with_them():
    def wrong(device):
        raise AssertionError("Tensor-likes are not close!")

    ranks = SimpleNamespace(device=torch.device("cpu"), gather=lambda own: ["", own, own])
    finding = check_kernel("masking", wrong, ranks)
    assert finding.passed is False
    assert "Ranks 1-2: AssertionError: Tensor-likes are not close!" in finding.detail
    assert check_kernel("masking", lambda device: None, ranks).passed


@pytest.mark.gpu
def test_every_kernel_passes_on_a_gpu():
    del os.environ["CUDA_VISIBLE_DEVICES"]
    diagnosis = doctor(ranks=1)
    assert {finding.passed for finding in diagnosis.findings if finding.topic == "kernels"} == {True}
