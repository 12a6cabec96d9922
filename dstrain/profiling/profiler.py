"""What PyTorch's profiler shows of the host's part in a step."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function, supported_activities

_STEP = "dstrain step"
_WAIT = re.compile(r"cu(da)?\w*Synchronize")
_NOT_THE_HOST = {
    # A launch counts, since it is where the host stands when the device's queue is full.
    "cuda": re.compile(r"cu(da)?[A-Z]"),
    "cpu": re.compile(r"(aten|mkldnn|c10d|dstrain)::|## Call CompiledFxGraph"),
}


@dataclass(frozen=True)
class HostWork:
    waits: int
    """How often the host stood still for a GPU."""
    seconds: float
    """In Python and autograd: the step without the operators on a CPU, and without CUDA's calls on a GPU."""


def profile_step(step: Callable[[], object], device: torch.device, trace: Path | None) -> HostWork:
    activities = supported_activities() if device.type == "cuda" else {ProfilerActivity.CPU}
    with profile(activities=activities) as profiler, record_function(_STEP):
        step()
    if trace:
        profiler.export_chrome_trace(str(trace))
    spans = sorted(
        (event.time_range.start, event.time_range.end, event.name)
        for event in profiler.events()
        if event.device_type == torch.autograd.DeviceType.CPU
    )
    [(start, end)] = [(first, last) for first, last, name in spans if name == _STEP]
    spans = [span for span in spans if start <= span[0] < end]
    elsewhere, covered = 0.0, start
    for first, last, name in spans:
        if last > covered and _NOT_THE_HOST[device.type].match(name):
            elsewhere += last - max(first, covered)
            covered = last
    return HostWork(sum(bool(_WAIT.match(name)) for _, _, name in spans), (end - start - elsewhere) / 1e6)
