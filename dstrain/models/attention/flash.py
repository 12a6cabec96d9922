"""Variable-length flash attention, through PyTorch's internal operator.

The public wrapper, `varlen_attn`, takes no dropout, and its arguments change with each release. The operator
beneath it takes dropout and grouped-query heads in every release that dstrain supports.
"""

from functools import cache

import torch
from torch import Tensor

from dstrain.kernels.self_check import usable
from dstrain.models.attention.packing import Packing


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Packing,
    keys: Packing,
    *,
    scale: float | None,
    causal: bool = False,
    window: int | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend from each span of `queries` to the same span of `keys`, on [tokens, heads, head width].

    `causal` and `window` are as in `AttentionPattern`. Where the two spans differ in length, they measure
    distance with the last query aligned to the last key.
    """
    reach = window - 1 if window else -1
    return torch.ops.aten._flash_attention_forward(
        *(states.contiguous() for states in (query, key, value)),
        queries.device_bounds,
        keys.device_bounds,
        queries.longest,
        keys.longest,
        dropout,
        causal,
        False,  # no debug mask
        scale=scale,
        window_size_left=reach,
        window_size_right=0 if causal else reach,
    )[0]


def fits(query: Tensor, dropout: float) -> bool:
    """Return whether flash attention supports this query's device, dtype and head width, and `dropout`."""
    if not (query.is_cuda and query.dtype == torch.bfloat16 and torch.backends.cuda.flash_sdp_enabled()):
        return False
    width = query.shape[-1]
    within_limits = width % 8 == 0 and width <= _widest_head(query.device)
    return within_limits and (not dropout or usable("attention dropout", dropout_self_check, query.device))


@cache
def _widest_head(device: torch.device) -> int:
    """Return the limit on a head's width.

    Beyond 192, the backward pass needs the shared memory of an A100, an H100 or a B200.
    """
    capability = torch.cuda.get_device_capability(device)
    return 256 if capability in ((8, 0), (9, 0)) or capability[0] == 10 else 192


def dropout_self_check(device: torch.device) -> None:
    """Raise unless the operator drops at the right rate, and uses the same mask in its backward pass.

    With one-hot values the output is the attention matrix, which shows what was dropped.
    """
    length, rate, packing = 64, 0.25, Packing([64, 64], device)
    noise = torch.randn(3, 2 * length, 2, length, generator=torch.Generator().manual_seed(0))
    query, key, upstream = noise.to(device, torch.bfloat16)
    value = torch.eye(length).repeat(2, 1)[:, None].repeat(1, 2, 1).to(device, torch.bfloat16)
    value.requires_grad_()
    # Keep the generator's state: a checkpointed layer reruns without this check, and must draw the same.
    with torch.random.fork_rng([device] * torch.cuda.is_initialized()):
        whole, dropped = (
            flash_attention(query, key, value, packing, packing, scale=0.05, dropout=p) for p in (0.0, rate)
        )
    kept = dropped != 0
    torch.testing.assert_close(kept.float().mean().item(), 1 - rate, rtol=0, atol=0.03)
    torch.testing.assert_close(dropped, whole * kept / (1 - rate), rtol=5e-2, atol=1e-3)
    by_span = (part.detach().float().unflatten(0, (2, length)) for part in (dropped, upstream))
    expected = torch.einsum("sqhk,sqhd->skhd", *by_span).flatten(0, 1)
    [gradient] = torch.autograd.grad(dropped, value, upstream)
    torch.testing.assert_close(gradient.float(), expected, rtol=5e-2, atol=2e-2)
