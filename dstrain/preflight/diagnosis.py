"""What `dstrain doctor` found."""

from dataclasses import dataclass
from typing import NamedTuple


class Finding(NamedTuple):
    topic: str
    passed: bool | None
    """None for what could not be checked here."""
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]

    @property
    def healthy(self) -> bool:
        return all(finding.passed is not False for finding in self.findings)
