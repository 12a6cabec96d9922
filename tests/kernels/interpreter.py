"""Run checks of Triton kernels on the CPU, in Triton's interpreter.

The interpreter must be chosen before Triton is imported, so the checks run in a pytest of their own.
"""

import os

import pytest
import torch

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

on_triton_devices = pytest.mark.parametrize(
    "device",
    [pytest.param(torch.device("cpu"), id="interpreter")]
    if INTERPRETING
    else [pytest.param(torch.device("cuda"), id="cuda", marks=pytest.mark.gpu)],
)
"""For a test that launches a kernel on `device`."""

on_every_path = pytest.mark.parametrize(
    ("path", "device"),
    [pytest.param("launch", torch.device("cpu"), id="interpreter")]
    if INTERPRETING
    else [
        pytest.param("eager", torch.device("cpu"), id="eager"),
        pytest.param("launch", torch.device("cuda"), id="cuda", marks=pytest.mark.gpu),
    ],
)
"""For a test that holds for a kernel module's `eager` and its `launch` alike."""
