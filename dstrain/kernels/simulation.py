"""Process-wide flags that say what `dstrain plan` is simulating.

`planning.fake_ops` sets them. Code that picks a kernel by the device reads `simulated` first.
"""

from dataclasses import dataclass


@dataclass
class Simulation:
    """The state of the simulation. The defaults mean a real run."""

    device: str | None = None
    """The simulated device type. Attention and dropout must save the tensors that they would save there."""
    fake_matmuls: bool = False
    """Whether PyTorch's CPU matmuls are faked to give zeros. No workaround may then do the real work."""


simulated = Simulation()
