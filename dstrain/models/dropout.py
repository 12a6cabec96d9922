"""A faster dropout for the CPU, where PyTorch's draws one number at a time and keeps a mask of floats.

Its masks still follow PyTorch's generator, which training seeds from the seed, the step, the rank and the
micro-batch's index. So, unlike Philox noise, dropout changes with the number of ranks.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.kernels.simulation import simulated

_LEVELS = 1 << 16
"""Each element gets 16 random bits, so a rate is rounded to a multiple of 1 / 65,536."""


def uses_bulk_dropout(states: Tensor) -> bool:
    """Return whether `drop` takes its own path for `states`: fp32 on a CPU, not compiled or simulated.

    A compiled layer draws its masks within its own kernels.
    """
    is_cpu_fp32 = states.is_cpu and states.dtype == torch.float32
    return is_cpu_fp32 and not (torch.compiler.is_compiling() or simulated.device)


def drop(states: Tensor, rate: float) -> Tensor:
    """Apply dropout at `rate`: with a byte mask drawn in bulk where that is faster, else `F.dropout`."""
    if not (uses_bulk_dropout(states) and 0 < (dropped := round(rate * _LEVELS)) < _LEVELS):
        return F.dropout(states, rate)
    # PyTorch's generator gives the seed, so a checkpointed layer draws the same mask again.
    source, count = np.random.SFC64(int(torch.randint(1 << 62, ()))), states.numel()
    bits = source.random_raw(-(-count // 4)).view(np.uint16)[:count]
    kept = torch.from_numpy(bits >= dropped).view(torch.uint8).view(states.shape)
    return (states * kept).mul_(_LEVELS / (_LEVELS - dropped))


class BulkDropout(nn.Dropout):
    """An `nn.Dropout` that uses `drop`."""

    def forward(self, states: Tensor) -> Tensor:
        return drop(states, self.p) if self.training else states


def replace_dropout(network: nn.Module) -> None:
    """Turn every `nn.Dropout` in the network into a `BulkDropout`, in place."""
    for module in network.modules():
        if type(module) is nn.Dropout:
            module.__class__ = BulkDropout  # patching each instance's `forward` would recompile for each
