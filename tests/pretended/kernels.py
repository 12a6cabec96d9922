"""Triton's launches, and the operators that PyTorch has for CUDA alone."""

import itertools

import torch
import torch.nn.functional as F

from tests.pretended.events import note
from tests.pretended.tensors import CUDA_ONLY, named, place, tensors_in, unwatched


def flash_attention(
    query, key, value, query_bounds, key_bounds, longest_query, longest_key, dropout, causal, debug_mask, *,
    scale=None, window_size_left=-1, window_size_right=-1,
):  # fmt: skip
    """What FlashAttention documents. Masks line a span's last query up with its last key."""
    width, group = query.shape[2], query.shape[1] // key.shape[1]
    assert query.dtype == key.dtype == value.dtype and query.dtype.itemsize == 2, "half precision only"
    assert width % 8 == 0 and width <= 256, f"heads of {width}"
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    with unwatched():
        queries, keys = (list(itertools.pairwise(bounds.tolist())) for bounds in (query_bounds, key_bounds))
    for spans, longest, states in ((queries, longest_query, query), (keys, longest_key, key)):
        assert (max(end - start for start, end in spans), spans[-1][1]) == (longest, len(states))
    outputs = []
    for asking, asked in zip(queries, keys, strict=True):
        q = query[slice(*asking)].float()
        k, v = (states[slice(*asked)].float().repeat_interleave(group, 1) for states in (key, value))
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        hidden = (ahead < -window_size_left) & (window_size_left >= 0)
        hidden |= ahead > 0 if causal else (ahead > window_size_right) & (window_size_right >= 0)
        scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or width**-0.5)
        shares = F.dropout(scores.masked_fill(hidden, -torch.inf).softmax(2), dropout)
        outputs.append(torch.einsum("hqk,khd->qhd", shares, v))
    return torch.cat(outputs).to(query.dtype).contiguous(), None, None, None, None


def _flash(function, *arguments, **options):
    note("kernel", "flash with dropout" if arguments[7] else "flash")
    return flash_attention(*arguments, **options)


def _addmm(function, total, left, right, *, out_dtype=None, **options):
    if out_dtype:
        note("kernel", "fp32 accumulation")
        left, right = left.to(out_dtype), right.to(out_dtype)
    return function(total, left, right, **options)


def _linear(function, rows, weight, bias=None):
    note("linear", len(weight))
    return function(rows, weight, bias)


def _sdpa(function, *arguments, **options):
    note("kernel", "cuDNN attention" if torch.backends.cuda.cudnn_sdp_enabled() else "masked attention")
    return function(*arguments, **options)


def _histc(function, values, **options):
    """Only CUDA counts integers."""
    return function(values.double(), **options).to(values.dtype)


def watch_kernels():
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def launch(kernel, *arguments, **options):
        current = named("cuda")
        if strays := {place(tensor) for tensor in tensors_in(arguments, options)} - {current}:
            raise RuntimeError(f"{kernel.__name__} is launched on {current}, with a tensor on {strays.pop()}")
        note("kernel", kernel.__name__)
        with unwatched():
            return interpret(kernel, *arguments, **options)

    InterpretedFunction.run = launch
    CUDA_ONLY.update(
        _flash_attention_forward=_flash,
        addmm=_addmm,
        histc=_histc,
        linear=_linear,
        scaled_dot_product_attention=_sdpa,
    )
