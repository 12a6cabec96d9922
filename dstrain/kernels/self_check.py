"""A GPU kernel earns its use by matching its twin once on each device."""

import logging
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch

log = logging.getLogger(__name__)

SelfCheck = Callable[[torch.device], None]
"""Runs a kernel and its twin on the device, and raises if they differ."""


@cache
def passes(name: str, check: SelfCheck, device: torch.device) -> bool:
    try:
        # A check may be due in the middle of any pass, even a checkpointed one, and must leave it as it is.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        ):
            check(device)
    except Exception as error:  # no triton, no compiler, an old card or a wrong result: all mean the same
        log.warning(
            f"The {name} kernel failed its self-check on {device} ({explain(error)}). "
            "Its slower eager form takes over, with the same results."
        )
        return False
    return True


def explain(error: Exception) -> str:
    reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if not re.search(r"C compiler|Python\.h|\b(gcc|clang|cc)\b", str(error)):
        return reason
    return (
        f"{reason} Triton builds its launchers with a C compiler and Python's headers: load one "
        "on the compute nodes (submit --setup 'module load gcc'), or set CC"
    )


def device_of(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, whichever holds the tensors."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def usable(name: str, check: SelfCheck, device: torch.device) -> bool:
    """Whether to run the kernel rather than its twin."""
    return device.type == "cuda" and passes(name, check, device)
