"""The result of `dstrain.train`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """How one call of `dstrain.train` ended: with a finished run, or with a checkpoint to resume from."""

    output: str
    """The run folder."""
    step: int
    """The step of the last checkpoint."""
    steps: int
    """The run's total number of steps."""
    model: str | None = None
    """The exported model's folder, or None if the run has not finished."""
    signal: int | None = None
    """The number of the signal that stopped the run early, if one did."""

    @property
    def finished(self) -> bool:
        """Whether the run has taken all its steps and has been exported."""
        return self.model is not None
