"""Use a GPU kernel only after it has matched its eager form, which is checked once on each device."""

import logging
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch

log = logging.getLogger(__name__)

SelfCheck = Callable[[torch.device], None]
"""Runs a kernel and its eager form on the device, and raises if they differ."""


@cache
def passes(name: str, check: SelfCheck, device: torch.device) -> bool:
    """Return whether `check` succeeds on `device`, and cache the answer. A failure warns about `name`."""
    try:
        # A check may run in the middle of any pass, even a checkpointed one, and must not disturb it.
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
    """Summarise a self-check's error in one line, with advice if the cause is a missing C compiler."""
    reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if not re.search(r"C compiler|Python\.h|\b(gcc|clang|cc)\b", str(error)):
        return reason
    return (
        f"{reason} Triton builds its launchers with a C compiler and Python's headers: load one "
        "on the compute nodes (submit --setup 'module load gcc'), or set CC"
    )


def device_of(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """Return a context that makes the tensor's GPU the current one, since Triton launches on that one."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def usable(name: str, check: SelfCheck, device: torch.device) -> bool:
    """Return whether to run a kernel rather than its eager form: only on a GPU where `check` passes."""
    return device.type == "cuda" and passes(name, check, device)
