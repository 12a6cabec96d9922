"""The learning-rate schedule: a linear warm-up, then the decay that `train.schedule` names."""

import math
from dataclasses import dataclass

from dstrain.config.schema import TrainConfig

_DEFAULT_WARMUP_RATIO = 0.01


@dataclass(frozen=True)
class Schedule:
    """The length of a run in optimiser steps, and the learning rate of each step.

    Example:
        >>> schedule = Schedule(TrainConfig(lr=1.0, warmup_steps=2, schedule="linear"), steps=6)
        >>> [schedule.rate(step) for step in range(1, 7)]
        [0.5, 1.0, 1.0, 0.75, 0.5, 0.25]
    """

    train: TrainConfig
    steps: int

    @classmethod
    def of(cls, train: TrainConfig, steps_per_epoch: int) -> "Schedule":
        """Build the schedule that lasts `train.steps`, or else `train.epochs`, or else one epoch."""
        return cls(train, train.steps or _whole_steps((train.epochs or 1) * steps_per_epoch))

    @property
    def warmup_steps(self) -> int:
        if self.train.warmup_steps is not None:
            return self.train.warmup_steps
        ratio = self.train.warmup_ratio
        return _whole_steps(self.steps * (_DEFAULT_WARMUP_RATIO if ratio is None else ratio))

    def rate(self, step: int) -> float:
        """Return the learning rate of `step`, counted from 1. Neither end of the run has a rate of 0."""
        warmup = self.warmup_steps
        if step <= warmup:
            return self.train.lr * step / warmup
        elapsed = (step - 1 - warmup) / (self.steps - warmup)
        factors = {
            "linear": 1 - elapsed,
            "cosine": (1 + math.cos(math.pi * elapsed)) / 2,
            "inverse_sqrt": math.sqrt(max(warmup, 1) / step),
            "constant": 1.0,
        }
        return self.train.lr * factors[self.train.schedule]


def _whole_steps(steps: float) -> int:
    """Round a number of steps up, ignoring floating-point error."""
    return math.ceil(round(steps, 6))  # 0.07 * 100 is a little over 7
