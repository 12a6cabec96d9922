"""The result of `dstrain.train_experts`."""

from dataclasses import dataclass, field


@dataclass
class LibraryOutcome:
    """How one call of `dstrain.train_experts` ended."""

    library: str
    """The library's folder."""
    trained: list[str] = field(default_factory=list)
    """The experts that this call finished."""
    skipped: list[str] = field(default_factory=list)
    """The experts that the library already had, or that another job finished meanwhile."""
    unfinished: list[str] = field(default_factory=list)
    """The experts that stopped early, were not begun, or are being trained by another job."""
    signal: int | None = None
    """The number of the signal that stopped the training, if one did."""
