"""A job that has GPUs and cannot use them stops with the cause."""

import json
import os
from pathlib import Path

import pytest
import torch

import dstrain
from dstrain.distributed import devices
from tests.cluster.processes import run
from tests.launching import DSTRAIN


@pytest.fixture(autouse=True)
def _no_sign_of_a_gpu(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    nvidia_smi("exit 6")


def nvidia_smi(script):
    Path("nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    Path("nvidia-smi").chmod(0o755)
    os.environ["PATH"] = f"{Path.cwd()}:{os.environ['PATH']}"


def test_a_machine_without_gpus_uses_its_cpu():
    assert devices.usable_gpus() == 0


@pytest.mark.parametrize(
    ("cuda", "driver", "cause"),
    [
        (
            "13.0",
            "550.54.15",
            r"driver is 550.54.15, but torch \S+ is built for CUDA 13.0, which needs 580.*Install",
        ),
        (None, "580.65", r"driver is 580.65, and torch \S+ is built without CUDA. Install"),
        ("12.8", "580.65", r"driver is 580.65, and torch \S+ is built for CUDA 12.8. CUDA .*Check the node"),
    ],
)
def test_the_message_names_the_driver_the_wheel_and_the_remedy(monkeypatch, cuda, driver, cause):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    nvidia_smi(f"echo 'NVIDIA H100, {driver}'")
    with pytest.raises(
        dstrain.UserError, match=rf"has a GPU \(NVIDIA H100\), but PyTorch can use none.*{cause}"
    ):
        devices.usable_gpus()


@pytest.mark.parametrize(
    "sign", ["SLURM_JOB_GPUS=0", "SLURM_STEP_GPUS=0,1", "SLURM_GPUS_ON_NODE=4", "nvidia3"]
)
def test_an_allocation_or_a_device_file_counts_without_nvidia_smi(monkeypatch, tmp_path, sign):
    monkeypatch.setenv(*sign.split("=")) if "=" in sign else (tmp_path / sign).touch()
    with pytest.raises(dstrain.UserError, match="nvidia-smi finds no driver"):
        devices.usable_gpus()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.usable_gpus() == 0


def test_inference_stops_too_unless_it_is_told_to_use_the_cpu(masked_model):
    with pytest.raises(dstrain.UserError, match="There is no device cuda:1"):
        dstrain.load(masked_model(), device="cuda:1")
    nvidia_smi("echo 'NVIDIA H100, 550.1'")
    with pytest.raises(dstrain.UserError, match="can use none"):
        dstrain.load(masked_model())
    assert dstrain.load(masked_model(), device="cpu").network.device.type == "cpu"


@pytest.mark.skipif(torch.cuda.device_count() > 0 or Path("/dev/nvidiactl").exists(), reason="its GPU works")
def test_training_stops_and_doctor_fails(config):
    nvidia_smi("echo 'NVIDIA H100, 550.1'")
    trained = run([*DSTRAIN, "train", config, "--ranks", 1])
    assert trained.returncode == 2 and "PyTorch can use none" in trained.stderr
    assert not Path("run").exists()
    examined = run([*DSTRAIN, "doctor", "--ranks", 2, "--json"])
    finding = json.loads(examined.stdout)["findings"][0]
    assert (examined.returncode, finding["topic"], finding["passed"]) == (1, "devices", False)
    assert "Ranks 0-1" in finding["detail"] and "The driver is 550.1" in finding["detail"]
