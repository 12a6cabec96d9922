"""The machine that a measurement was made on, and the rate at which it multiplies matrices."""

import platform
import re
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from dstrain.kernels.matmul import linear

_SIDES = (256, 512, 1024, 2048, 4096, 8192)
_LEAST_SECONDS = 0.25


def describe_hardware(device: torch.device) -> dict[str, Any]:
    """Return the processor's name, a rank's threads, the host's memory, and any GPU's name and memory."""
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return {
        "cpu": _processor(),
        "threads_per_rank": torch.get_num_threads(),
        "host_bytes": psutil.virtual_memory().total,
        "gpu": gpu and gpu.name,
        "gpu_bytes": gpu and gpu.total_memory,
    }


def describe_versions() -> dict[str, str | None]:
    """Return the versions of Python, CUDA and the main packages, with None for any that is absent."""
    packages = ("dstrain", "torch", "deepspeed", "transformers", "triton")
    versions = {name: installed_version(name) for name in packages}
    return {"python": platform.python_version(), "cuda": torch.version.cuda, **versions}


def installed_version(package: str) -> str | None:
    """Return a package's version without importing it, or None if it is not installed."""
    return next((found.version for found in metadata.distributions(name=package)), None)


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the best FLOP/s of square matmuls over several sizes, with the kernel that training uses."""
    rates = []
    for side in _SIDES:
        left, right = torch.randn(2, side, side, device=device, dtype=dtype)
        _seconds(left, right, calls=1)  # the first call of a shape sets it up
        once = _seconds(left, right, calls=1)
        calls = max(1, round(_LEAST_SECONDS / once))
        rates.append(2 * side**3 * calls / _seconds(left, right, calls))
        if once > _LEAST_SECONDS / 2:
            break
    return max(rates)


def _seconds(left: torch.Tensor, right: torch.Tensor, calls: int) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        product = linear(left, right)
    product[0, 0].item()  # waits for the device
    return time.perf_counter() - started


def _processor() -> str:
    with suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor() or platform.machine()
