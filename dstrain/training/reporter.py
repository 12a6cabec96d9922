"""Report metrics and validation results to the terminal, the run folder and external loggers, on rank 0."""

import logging
from collections.abc import Sequence
from datetime import datetime

from dstrain.distributed.ranks import Ranks
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import JsonlWriter, Metrics, records
from dstrain.runs.loggers import Logger
from dstrain.training.progress import Progress, printable
from dstrain.training.validation import Validation

log = logging.getLogger(__name__)


_SAMPLES_SHOWN = 4


class Reporter:
    """The interface through which the loop reports. This base class, for ranks other than 0, does nothing."""

    def step(self, metrics: Metrics) -> None:
        """Report the metrics of a finished training step."""

    def validation(self, step: int, validation: Validation) -> None:
        """Report a validation that ran after `step`, which is 0 for the one before training."""


class MainReporter(Reporter):
    """Rank 0's reporter, which writes the run's JSON Lines files, feeds the loggers and shows progress.

    Each validation score is printed beside its value at the run's first validation.
    """

    def __init__(self, folder: RunFolder, progress: Progress, loggers: Sequence[Logger]) -> None:
        self._folder, self._progress, self._loggers = folder, progress, loggers
        self._metrics, self._samples = JsonlWriter(folder.metrics), JsonlWriter(folder.samples)
        first = next(records(folder.samples), {})
        self._baseline = {name: value for name, value in first.items() if value is not None}

    def start(self, done: int, ranks: Ranks) -> None:
        """Record in `starts.jsonl` that training starts or resumes now, with `done` steps finished."""
        time = datetime.now().astimezone().isoformat(" ", "seconds")
        line = {"step": done, "ranks": ranks.size, "device": ranks.device.type, "time": time}
        JsonlWriter(self._folder.starts).append(line)

    def step(self, metrics: Metrics) -> None:
        self._metrics.append(metrics)
        self._send(metrics)
        if metrics.get("skipped"):
            log.warning(f"Step {metrics['step']} was skipped: its loss or gradient is not finite.")
        self._progress.update(metrics["step"], metrics["loss"], metrics["tokens"], metrics["tokens_per_s"])

    def validation(self, step: int, validation: Validation) -> None:
        scores = {"step": step, **validation.scores}
        if step:
            self._metrics.amend(scores)
        self._samples.amend(scores | {"samples": validation.samples})  # a kill may have it made twice
        self._send(scores)
        lines = [f"Validation at step {step}"]
        for sample in validation.samples[:_SAMPLES_SHOWN]:
            lines += [f"  {name:>10}  {printable(text)}" for name, text in sample.items()] + [""]
        for name, value in validation.scores.items():
            first = self._baseline.get(name)
            since = "" if first is None else f"  ({first:.2f} at step {self._baseline['step']})"
            lines.append(f"  {name.removeprefix('valid_'):>12} {value:6.2f}{since}")
        log.info("\n".join(lines))
        self._baseline = self._baseline or scores

    def _send(self, metrics: Metrics) -> None:
        for logger in self._loggers:
            logger.send(metrics)
