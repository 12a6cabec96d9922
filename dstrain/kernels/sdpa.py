"""PyTorch's fused attention, without its cuDNN back end.

PyTorch prefers that one on H100 and later cards. It builds a plan for each new shape, and packed batches
have a new shape at every step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Unlike `sdpa_kernel`, it turns on no back end that the caller has turned off."""
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_on)


def sdpa(*arguments: Any, **options: Any) -> Tensor:
    with without_cudnn_attention():
        return F.scaled_dot_product_attention(*arguments, **options)
