"""PyTorch's fused attention (`scaled_dot_product_attention`), without its cuDNN back end.

PyTorch prefers cuDNN on H100 and later cards. But cuDNN builds a plan for each new shape, and packed batches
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
    """Turn off cuDNN attention within the block.

    Unlike `sdpa_kernel`, this turns on no back end that the caller has turned off.
    """
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_on)


def sdpa(*arguments: Any, **options: Any) -> Tensor:
    """Call `F.scaled_dot_product_attention` with cuDNN attention turned off."""
    with without_cudnn_attention():
        return F.scaled_dot_product_attention(*arguments, **options)
