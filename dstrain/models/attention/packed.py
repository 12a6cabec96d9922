"""Attention within each packed example, plugged into stock models through transformers' own registry."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from dstrain.kernels.sdpa import sdpa, without_cudnn_attention
from dstrain.kernels.self_check import usable
from dstrain.models.attention import flash
from dstrain.models.attention.packing import Packing
from dstrain.models.dropout import drop, is_quicker

IMPLEMENTATION = "dstrain_packed"

LONG_EXAMPLE = 64
"""From this length on, a CPU is faster with a call for each causal example than with masked rows."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Attention on [tokens, heads, head width]. A token sees others less than `window` away.

    Keys and values may have fewer heads, each shared by a group of the queries' heads.
    """
    if window and window >= packing.longest:
        window = None
    if not softcap:
        if flash.fits(query, dropout) and usable("variable-length attention", self_check, query.device):
            return attend_variable_length(query, key, value, packing, scale, causal, window, dropout)
        if query.is_cpu and causal and not window and packing.longest >= LONG_EXAMPLE:
            return attend_one_by_one(query, key, value, packing, scale, dropout)
    return attend_in_rows(query, key, value, packing, scale, causal, window, dropout, softcap)


def attend_variable_length(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    scale: float | None,
    causal: bool,
    window: int | None,
    dropout: float = 0.0,
) -> Tensor:
    options: dict[str, Any] = {"scale": scale, "causal": causal, "window": window, "dropout": dropout}
    return flash.flash_attention(query, key, value, packing, packing, **options)


def attend_one_by_one(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float | None, dropout: float = 0.0
) -> Tensor:
    """Causal attention with no mask, so the kernel skips the half that no token sees."""
    exact = torch.promote_types(query.dtype, torch.float32)  # the CPU's bf16 kernel is the slower one
    examples = (one_by_one(states.to(exact), packing) for states in (query, key, value))
    outputs = [
        sdpa(q, k, v, None, dropout, is_causal=True, scale=scale, enable_gqa=True)
        for q, k, v in zip(*examples, strict=True)
    ]
    return end_to_end(outputs).to(query.dtype)


def one_by_one(states: Tensor, packing: Packing) -> list[Tensor]:
    """[tokens, heads, head width] -> for each example, [1, heads, its tokens, head width]"""
    return [example.transpose(1, 2) for example in states[None].split(packing.lengths.tolist(), dim=1)]


def end_to_end(examples: list[Tensor]) -> Tensor:
    """The inverse of `one_by_one`."""
    return torch.cat([example.transpose(1, 2) for example in examples], dim=1).squeeze(0)


def attend_in_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    scale: float | None,
    causal: bool,
    window: int | None,
    dropout: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    rows = packing.rows
    query, key, value = (rows.scatter(states).transpose(1, 2) for states in (query, key, value))
    output = _attend_under_mask(query, key, value, rows.mask(causal, window), scale, dropout, softcap)
    return rows.gather(output.transpose(1, 2))


def _attend_under_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor,
    scale: float | None,
    dropout: float,
    softcap: float | None,
) -> Tensor:
    """Attention on [rows, heads, tokens, head width]."""
    # On CUDA, the fused kernel that takes a mask does not take grouped heads.
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    if not (softcap or (dropout and is_quicker(query))):
        return sdpa(query, key, value, allowed, dropout, scale=scale)
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.mT
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~allowed, torch.finfo(scores.dtype).min)
    return drop(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout) @ value


def self_check(device: torch.device) -> None:
    packing = Packing([5, 1, 150, 40], device)
    noise = torch.randn(4, 196, 2, 64, generator=torch.Generator().manual_seed(0))
    *states, upstream = (part.to(device, torch.bfloat16).requires_grad_() for part in noise)
    query, key, value = states
    for causal, window, key_heads in ((False, None, 2), (False, 9, 2), (True, None, 1), (True, 9, 2)):
        outputs = [
            path(query, key[:, :key_heads], value[:, :key_heads], packing, 0.1, causal, window)
            for path in (attend_variable_length, attend_in_rows)
        ]
        fast, plain = ((output, *torch.autograd.grad(output, states, upstream)) for output in outputs)
        torch.testing.assert_close(fast, plain, rtol=5e-2, atol=5e-2)


Attention = Callable[..., Tensor]
"""Stands in for `attend`. It takes the layer, and then the same arguments."""


def packed_arguments(packing: Packing) -> dict[str, Any]:
    """What to pass to a stock model with a packed sequence. Any 4-D mask stops it building its own."""
    return {"packing": packing, "attention_mask": torch.empty(0, 0, 0, 0, device=packing.device)}


@torch.compiler.disable  # what it does depends on every length in the batch
def _for_transformers(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packing: Packing | None = None,
    attention: Attention | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if packing is None:
        return _unpacked(module, query, key, value, attention_mask, **options)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    attend_in_layer: Attention = partial(attention, module) if attention else attend
    output = attend_in_layer(
        query,
        key,
        value,
        packing,
        scale=options.get("scaling"),
        dropout=options.get("dropout", 0.0),
        causal=bool(module.is_causal),
        window=options.get("sliding_window"),
        softcap=options.get("softcap"),
    )
    return output.unsqueeze(0), None


def _unpacked(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """A padded batch, as in generation."""
    if not (softcap := options.get("softcap")):
        with without_cudnn_attention():
            return sdpa_attention_forward(module, query, key, value, allowed, **options)
    if allowed is None:  # transformers leaves out a mask that is merely causal
        queries, keys = query.shape[2], key.shape[2]
        allowed = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    scale, dropout = options.get("scaling"), options.get("dropout", 0.0)
    return _attend_under_mask(query, key, value, allowed, scale, dropout, softcap).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _for_transformers)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
