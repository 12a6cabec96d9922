"""Attention that keeps the examples of a packed sequence apart.

Importing this module registers it with transformers as `IMPLEMENTATION`, so unmodified models can use it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from dstrain.kernels.sdpa import sdpa, without_cudnn_attention
from dstrain.kernels.self_check import usable
from dstrain.kernels.simulation import simulated
from dstrain.models.attention import flash
from dstrain.models.attention.packing import Packing, Rows
from dstrain.models.attention.patterns import CAUSAL, FULL, AttentionPattern
from dstrain.models.dropout import drop, uses_bulk_dropout

IMPLEMENTATION = "dstrain_packed"

LONG_EXAMPLE = 64
"""From this length on, a CPU is faster with a call for each causal example than with masked rows."""
_ALIGNMENT = 8


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    pattern: AttentionPattern = FULL,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    **fields: Any,
) -> Tensor:
    """Attend within each example, on [tokens, heads, head width], by the fastest kernel for `pattern`.

    Keys and values may have fewer heads than the queries (grouped-query attention). `scale` defaults to 1 /
    sqrt(head width), and a `softcap` c turns each score x into c * tanh(x / c). `sinks` has a score for
    each head, of a key with no value that every query sees. Further keywords, such as `causal=True`, replace
    fields of the pattern.
    """
    pattern = replace(pattern, **fields)
    if pattern.has_fused_kernel and not softcap and sinks is None:
        if pattern.window and pattern.window >= packing.longest:
            pattern = replace(pattern, window=None)
        if flash.fits(query, dropout) and usable("variable-length attention", self_check, query.device):
            flags: dict[str, Any] = {"causal": pattern.causal, "window": pattern.window}
            return flash.flash_attention(
                query, key, value, packing, packing, scale=scale, dropout=dropout, **flags
            )
        if query.is_cpu and not simulated.device and pattern == CAUSAL and packing.longest >= LONG_EXAMPLE:
            return attend_per_example(query, key, value, packing, scale, dropout)
    return attend_in_rows(query, key, value, packing, pattern, scale, dropout, softcap, sinks)


def attend_per_example(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float | None, dropout: float = 0.0
) -> Tensor:
    """Run causal attention with a call for each example. With no mask, the kernel skips the hidden half."""
    exact = torch.promote_types(query.dtype, torch.float32)  # the CPU's bf16 kernel is the slower one
    examples = (split_examples(states.to(exact), packing) for states in (query, key, value))
    outputs = [
        sdpa(q, k, v, None, dropout, is_causal=True, scale=scale, enable_gqa=True)
        for q, k, v in zip(*examples, strict=True)
    ]
    return join_examples(outputs).to(query.dtype)


def split_examples(states: Tensor, packing: Packing) -> list[Tensor]:
    """Split [tokens, heads, head width] into a [1, heads, its tokens, head width] for each example."""
    return [example.transpose(1, 2) for example in states[None].split(packing.lengths.tolist(), dim=1)]


def join_examples(examples: list[Tensor]) -> Tensor:
    """Join the examples into [tokens, heads, head width] again: the inverse of `split_examples`."""
    return torch.cat([example.transpose(1, 2) for example in examples], dim=1).squeeze(0)


def attend_in_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    pattern: AttentionPattern,
    scale: float | None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Do what `attend` does, with the examples in padded rows under a dense mask. It runs any pattern."""
    rows, allowed = packing.rows, packing.rows.allowed(pattern)
    return attend_in_masked_rows(query, key, value, rows, allowed, scale, dropout, softcap, sinks)


def attend_in_masked_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rows: Rows,
    allowed: Tensor,
    scale: float | None,
    dropout: float,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend on packed [tokens, heads, head width], under a mask of `rows`: [rows, 1, queries, keys]."""
    query, key, value = (rows.scatter(states).transpose(1, 2) for states in (query, key, value))
    sinks = None if sinks is None else sinks[:, None]
    output = attend_under_mask(query, key, value, allowed, scale, dropout, softcap, sinks)
    return rows.gather(output.transpose(1, 2))


def attend_under_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor,
    scale: float | None,
    dropout: float,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend on [rows, heads, tokens, head width], where the boolean mask `allowed` is true.

    `sinks` broadcasts against [heads, queries].
    """
    if sinks is not None:
        scale = scale or query.shape[-1] ** -0.5
        widened = _with_sink_key(query, key, value, allowed, sinks / scale)
        return attend_under_mask(*widened, scale, dropout, softcap)[..., : value.shape[-1]]
    # On CUDA, the fused kernel that takes a mask does not take grouped heads.
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    if not (softcap or (dropout and uses_bulk_dropout(query))):
        return sdpa(query, key, value, allowed, dropout, scale=scale)
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.mT
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~allowed, torch.finfo(scores.dtype).min)
    return drop(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout) @ value


def _with_sink_key(
    query: Tensor, key: Tensor, value: Tensor, allowed: Tensor, scores: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Add a key with no value, whose product with a query is `scores`, so that a fused kernel can run sinks.

    The queries carry `scores` in a new dimension, which only the new key reads. Zeros keep the sizes aligned.
    """
    (keys, width), rest = key.shape[-2:], _ALIGNMENT - 1
    carried = scores.to(query.dtype)[..., None].expand(*query.shape[:-1], 1)
    key, value = (F.pad(states, (0, _ALIGNMENT, 0, _ALIGNMENT)) for states in (key, value))
    key[..., keys, width].fill_(1)
    allowed = F.pad(F.pad(allowed, (0, 1), value=True), (0, rest))
    return F.pad(torch.cat([query, carried], dim=-1), (0, rest)), key, value, allowed


def self_check(device: torch.device) -> None:
    """Raise unless flash attention matches `attend_in_rows` on this device, in outputs and in gradients."""
    packing = Packing([5, 1, 150, 40], device)
    noise = torch.randn(4, 196, 2, 64, generator=torch.Generator().manual_seed(0))
    *states, upstream = (part.to(device, torch.bfloat16).requires_grad_() for part in noise)
    query, key, value = states
    for causal, window, key_heads in ((False, None, 2), (False, 9, 2), (True, None, 1), (True, 9, 2)):
        inputs = query, key[:, :key_heads], value[:, :key_heads], packing
        fused = flash.flash_attention(*inputs, packing, scale=0.1, causal=causal, window=window)
        outputs = fused, attend_in_rows(*inputs, AttentionPattern(causal, window), 0.1)
        fast, plain = ((output, *torch.autograd.grad(output, states, upstream)) for output in outputs)
        torch.testing.assert_close(fast, plain, rtol=5e-2, atol=5e-2)


Attention = Callable[..., Tensor]
"""A method's replacement for `attend`: (layer, query, key, value, packing, **options) -> output.

The options are `causal`, `window`, `scale`, `softcap` and `dropout`, and `sinks` if the layer has them.
"""


def packed_arguments(packing: Packing, pattern: AttentionPattern | None = None) -> dict[str, Any]:
    """Return the keyword arguments that make a transformers model attend within a packed sequence.

    The mask is empty and unused: any 4-D mask stops the model from building its own.
    """
    mask = torch.empty(0, 0, 0, 0, device=packing.device)
    return {"packing": packing, "pattern": pattern, "attention_mask": mask}


@torch.compiler.disable  # what it does depends on every length in the batch
def _for_transformers(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packing: Packing | None = None,
    pattern: AttentionPattern | None = None,
    attention: Attention | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Adapt `attend` to transformers, whose query, key and value are [1, heads, tokens, head width]."""
    if packing is None:
        return _unpacked(module, query, key, value, attention_mask, **options)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    pattern = (pattern or AttentionPattern(bool(module.is_causal))).within(options.get("sliding_window"))
    rest: dict[str, Any] = {"scale": options.get("scaling"), "softcap": options.get("softcap")}
    rest["dropout"] = options.get("dropout", 0.0)
    if options.get("s_aux") is not None:
        rest["sinks"] = options["s_aux"]
    if (width := value.shape[-1]) != key.shape[-1]:  # as in latent attention. The kernels take one width
        rest["scale"], common = rest["scale"] or key.shape[-1] ** -0.5, max(width, key.shape[-1])
        query, key, value = (_widened(states, common) for states in (query, key, value))
    if attention:
        output = attention(
            module, query, key, value, packing, causal=pattern.causal, window=pattern.window, **rest
        )
    else:
        output = attend(query, key, value, packing, pattern, **rest)
    return (output if output.shape[-1] == width else output[..., :width].contiguous()).unsqueeze(0), None


def _widened(states: Tensor, width: int) -> Tensor:
    return F.pad(states, (0, width - states.shape[-1])) if states.shape[-1] < width else states


def _unpacked(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attend over an ordinary padded batch, as in generation."""
    softcap, sinks = options.get("softcap"), options.get("s_aux")
    if not softcap and sinks is None:
        with without_cudnn_attention():
            return sdpa_attention_forward(module, query, key, value, allowed, **options)
    if allowed is None:  # transformers leaves out a mask that is merely causal
        queries, keys = query.shape[2], key.shape[2]
        allowed = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    scale, dropout = options.get("scaling"), options.get("dropout", 0.0)
    sinks = None if sinks is None else sinks[:, None]
    return attend_under_mask(query, key, value, allowed, scale, dropout, softcap, sinks).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _for_transformers)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
