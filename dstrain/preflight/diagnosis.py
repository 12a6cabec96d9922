"""The result of `dstrain doctor`."""

from dataclasses import dataclass
from typing import NamedTuple


class Finding(NamedTuple):
    """The result of one check of `dstrain doctor`."""

    topic: str
    """What was checked, such as `versions`, `devices`, `deepspeed`, `all-reduce`, `folder` or `kernels`."""
    passed: bool | None
    """Whether the check passed, or None if it could not run on this machine."""
    detail: str
    """What was measured, or what went wrong."""


@dataclass(frozen=True)
class Diagnosis:
    """The results of all the checks of `dstrain doctor`."""

    findings: list[Finding]
    """One or more findings for each topic."""

    @property
    def healthy(self) -> bool:
        """Whether no check failed. A check that could not run is not a failure."""
        return all(finding.passed is not False for finding in self.findings)
