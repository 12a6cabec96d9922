"""Split a stretch of time into named phases."""

import itertools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch


class Stopwatch:
    """Times consecutive phases, each of which lasts until the next begins.

    On a GPU it records CUDA events, so the host waits for the device only in `collect`.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[tuple[str, Any]] = []
        self._inside = False

    def begin(self, phase: str) -> None:
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        self._marks.append((phase, event if self._on_gpu else time.perf_counter()))

    def watching(self, phase: str, work: Callable[..., Any], then: str | None = None) -> Callable[..., Any]:
        """Wrap `work` so that calling it begins `phase`, and its return begins `then`, if that is given.

        A call from within other wrapped work begins no phase.
        """

        def watched(*arguments: Any, **options: Any) -> Any:
            if self._inside:
                return work(*arguments, **options)
            self.begin(phase)
            self._inside = True
            try:
                return work(*arguments, **options)
            finally:
                self._inside = False
                if then:
                    self.begin(then)

        return watched

    def collect(self) -> dict[str, float]:
        """End the current phase, and return the total seconds of each phase since the last call."""
        self.begin("end")
        marks, self._marks = self._marks, []
        if self._on_gpu:
            torch.cuda.synchronize()
        seconds: dict[str, float] = Counter()  # type: ignore[assignment]
        for (phase, start), (_, end) in itertools.pairwise(marks):
            seconds[phase] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        return dict(seconds)
