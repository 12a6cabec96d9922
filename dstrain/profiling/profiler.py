"""Measure the host's overhead in a step, and its waits for the GPU, with PyTorch's profiler."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function, supported_activities

_STEP = "dstrain step"
_WAIT = re.compile(r"cu(da)?\w*Synchronize")
_NOT_THE_HOST = {
    # Kernel launches are left out too, since the host blocks in them when the device's queue is full.
    "cuda": re.compile(r"cu(da)?[A-Z]"),
    "cpu": re.compile(r"(aten|mkldnn|c10d|dstrain)::|## Call CompiledFxGraph"),
}


@dataclass(frozen=True)
class HostWork:
    """The host's part in one profiled step."""

    waits: int
    """The number of CUDA synchronisations, in which the host waited for the GPU."""
    seconds: float
    """The time in Python and autograd: the step without its operators on a CPU, or CUDA's calls on a GPU."""


def profile_step(step: Callable[[], object], device: torch.device, trace: Path | None) -> HostWork:
    """Call `step` under the profiler and return the host's part. `trace` is a file for a Chrome trace."""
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
