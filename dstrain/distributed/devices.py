"""Find the GPUs that this process can use, choose a precision for them, and copy tensors to them.

A GPU that is present but unusable is an error, so that a job never falls back to the CPU unnoticed.
"""

import logging
import os
import subprocess
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dstrain.errors import UserError, first_line

log = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
_SLURM_GPUS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_NO_GPUS = ("", "-1", "NoDevFiles")
_LEAST_DRIVER = {"12": 525, "13": 580}
"""The oldest NVIDIA driver that each major version of CUDA supports."""


def usable_gpus() -> int:
    """Count the GPUs that PyTorch can use: 0 if there are none, or if CUDA_VISIBLE_DEVICES hides them all.

    Raises `UserError`, with the likely cause, if the machine or the Slurm job has GPUs and PyTorch can use
    none.
    """
    with warnings.catch_warnings(action="ignore"):  # the message below says more
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    given = _given_by_slurm()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPUS:
        if given:
            log.warning(f"{given}, but CUDA_VISIBLE_DEVICES hides them, so it runs on the CPU.")
        return 0
    cards, driver = _ask_the_driver()
    if evidence := given or (cards and f"This machine has a GPU ({cards[0]})") or _device_file():
        raise UserError(
            f"{evidence}, but PyTorch can use none. {_cause(driver)} "
            "To run on the CPU anyway, set CUDA_VISIBLE_DEVICES to an empty value."
        )
    return 0


def check_device(device: torch.device) -> None:
    """Raise `UserError` if the user has named a CUDA device that PyTorch does not see."""
    if device.type == "cuda" and (device.index or 0) >= (count := usable_gpus()):
        raise UserError(f"There is no device {device}: PyTorch sees {count} GPUs here.")


def _given_by_slurm() -> str | None:
    has_count = os.environ.get("SLURM_GPUS_ON_NODE", "0") not in ("", "0")
    return "Slurm gave this job GPUs" if has_count or any(map(os.environ.get, _SLURM_GPUS)) else None


def _device_file() -> str | None:
    """Look for an accessible GPU device file, which a container may have without nvidia-smi.

    Slurm denies access to the files of other jobs' GPUs.
    """
    files = sorted(file for file in _DEVICE_FILES.glob("nvidia[0-9]*") if os.access(file, os.R_OK | os.W_OK))
    return f"This machine has a GPU ({files[0]})" if files else None


def _ask_the_driver() -> tuple[list[str], str | None]:
    """Return the GPUs' names and the driver's version, from nvidia-smi."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return [], None
    rows = [line.rpartition(", ") for line in answer.splitlines() if ", " in line]
    return [name for name, _, _ in rows], rows[0][2] if rows else None


def _cause(driver: str | None) -> str:
    """Explain why PyTorch can use no GPU, and what to do, given the driver's version."""
    wheel, cuda = f"torch {torch.__version__}", torch.version.cuda
    remedy = "Install a torch of 2.11 or later that is built for this driver's CUDA"
    found = f"The driver is {driver}" if driver else "nvidia-smi finds no driver"
    if not cuda:
        return f"{found}, and {wheel} is built without CUDA. {remedy}."
    needed = _LEAST_DRIVER.get(cuda.partition(".")[0], 0)
    if driver and (major := driver.partition(".")[0]).isdecimal() and int(major) < needed:
        return f"{found}, but {wheel} is built for CUDA {cuda}, which needs {needed} or later. {remedy}."
    return (
        f"{found}, and {wheel} is built for CUDA {cuda}. {_start_up_error()} "
        "Check the node, and in a container that it was started with its GPUs (--nv, --gpus)."
    )


def _start_up_error() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return f"CUDA says: {first_line(error)[:200].rstrip('.')}."
    return "CUDA finds no device."


def choose_precision(wanted: str, device: torch.device) -> str:
    """Resolve `train.precision` for `device`: `auto` is bf16 on a GPU that supports it, and otherwise fp32.

    Example:
        >>> choose_precision("auto", torch.device("cpu"))
        'fp32'
    """
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if wanted == "auto":
        return "bf16" if has_bf16 else "fp32"
    if wanted == "bf16" and device.type == "cuda" and not has_bf16:
        raise UserError(f"The {torch.cuda.get_device_name(device)} has no bf16. Set train.precision=fp32.")
    return wanted


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy host values to `device` without making the host wait for the device."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
