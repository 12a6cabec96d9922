"""`F.linear` with workarounds for the CPUs on which PyTorch's default matmul is slow."""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.kernels.simulation import simulated

_LEAST_SIDE = 128
"""If any side of a matmul is below this, oneDNN's set-up for a new shape costs more than it saves."""
_WIDENED_AT_ONCE = 1 << 22
"""How many elements of a bf16 weight are converted to fp32 at a time."""


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` on a matrix `rows`, outside autograd, through oneDNN where that is faster."""
    is_cpu_fp32 = rows.device.type == "cpu" and rows.dtype == torch.float32
    if is_cpu_fp32 and min(*rows.shape, len(weight)) >= _LEAST_SIDE and has_faster_route(rows.dtype):
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return stock_linear(rows, weight, bias)


def stock_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` on a matrix `rows`, going through fp32 on a CPU that lacks bf16 matmuls.

    Unlike `linear` it never has oneDNN copy the weight, so it suits a weight as large as an LM head's.
    """
    if not (rows.is_cpu and rows.dtype == torch.bfloat16 and has_faster_route(rows.dtype)):
        return F.linear(rows, weight, bias)
    wide, output = rows.float(), rows.new_empty(len(rows), len(weight))
    size = max(1, _WIDENED_AT_ONCE // max(1, weight.shape[1]))
    for part in (slice(start, start + size) for start in range(0, len(weight), size)):
        output[:, part] = F.linear(wide, weight[part].float(), None if bias is None else bias[part].float())
    return output


def has_faster_route(dtype: torch.dtype) -> bool:
    """Return whether a workaround beats PyTorch's CPU matmul for `dtype`. Never while matmuls are faked."""
    return not simulated.fake_matmuls and (lacks_bf16() if dtype == torch.bfloat16 else prefers_onednn())


@cache
def lacks_bf16() -> bool:
    """Return whether oneDNN has no bf16 matmul for this CPU.

    PyTorch's own bf16 matmul is then up to a hundred times slower than going through fp32.
    """
    return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


@cache
def prefers_onednn() -> bool:
    """Return whether this is an AMD CPU with AVX-512, and oneDNN is available.

    PyTorch gives fp32 matmuls to MKL, which reaches half of oneDNN's rate on such cores.
    """
    processors = Path("/proc/cpuinfo")
    is_amd = processors.exists() and "AuthenticAMD" in processors.read_text()
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd and has_avx512 and torch.backends.mkldnn.is_available()
