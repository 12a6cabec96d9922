"""How a start of `experts train` ended."""

from dataclasses import dataclass, field


@dataclass
class LibraryOutcome:
    library: str
    trained: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """The library had them already."""
    unfinished: list[str] = field(default_factory=list)
    """Stopped early, not begun, or in the hands of another job."""
    signal: int | None = None
    """The signal that stopped the training, if one did."""
