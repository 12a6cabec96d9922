"""What `dstrain plan` is simulating just now. Code that picks a kernel by the device looks here first."""

from dataclasses import dataclass


@dataclass
class Simulation:
    device: str | None = None
    """Attention and dropout must keep the tensors that they would on this kind of device."""
    fake_matmuls: bool = False
    """PyTorch's CPU matmuls give zeros, so no other route may do the real work."""


simulated = Simulation()
