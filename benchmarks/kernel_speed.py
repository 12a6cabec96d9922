"""Time each Triton kernel beside eager PyTorch, torch.compile and, where it is installed, Liger.

    python benchmarks/kernel_speed.py

It needs only torch and triton. The default sizes are those of XLM-R-XXL's head. Without a GPU it runs the
kernels in Triton's interpreter, which shows that the script works and nothing about speed. Sparse attention
is timed beside PyTorch's fused attention under a dense mask.
"""

import argparse
import importlib.util
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).parents[1]))
from dstrain.kernels import cross_entropy, cross_entropy_hessian, masking, neumann, range_attention
from dstrain.kernels.philox import RANGE
from dstrain.kernels.sdpa import sdpa

Contenders = dict[str, Callable[[], object]]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--vocabulary", type=int, default=250_880)
    parser.add_argument("--rows", type=int, default=2048, help="the scored positions, or an example's tokens")
    parser.add_argument("--shard", type=int, default=1 << 27, help="the elements of a Neumann vector")
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--backend", default="inductor", help="torch.compile's")
    options = parser.parse_args()
    if DEVICE.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    import triton

    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "Triton's interpreter"
    print(
        json.dumps(
            {"device": device, "torch": torch.__version__, "triton": triton.__version__, **vars(options)}
        )
    )
    for kernel, contenders in KERNELS.items():
        if DEVICE.type == "cuda":
            kernel.self_check(DEVICE)
        for name, work in contenders(options, partial(torch.compile, backend=options.backend)).items():
            try:
                figures = measure(work, options.repeats)
            except Exception as error:  # a peer may run out of memory, or lack a compiler
                if name == "dstrain":
                    raise
                figures = {"failed": f"{type(error).__name__}: {error}"[:160]}
            print(
                json.dumps({"kernel": kernel.__name__.rpartition(".")[2], "by": name, **figures}), flush=True
            )


def measure(work: Callable[[], object], repeats: int) -> dict[str, object]:
    """The median time, and on a GPU the most memory beyond the inputs. The first call compiles."""
    work()
    if on_gpu := DEVICE.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    added = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() if on_gpu else 0
    return {"ms": round(1000 * statistics.median(times), 3), "added_gib": round(added / 2**30, 2)}


def precision() -> torch.dtype:
    has_bf16 = DEVICE.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    return torch.bfloat16 if has_bf16 else torch.float32


def masks(options: argparse.Namespace, compiled: Callable) -> Contenders:
    tokens, spans = torch.arange(16 * options.rows, device=DEVICE), torch.arange(options.rows, device=DEVICE)
    threshold = torch.full_like(spans, RANGE // 2)
    noise = masking.MaskSpec(tokens >= 0, tokens % 16, tokens // 16, spans, 0 * spans, threshold, spans + 0.5)

    def eager(*arguments: object) -> masking.Masked:
        return masking.select(*masking.eager(*arguments))

    paths = {"dstrain": masking.launch, "eager": eager, "torch.compile": compiled(eager)}
    return {name: partial(path, tokens, noise, 3, 0, 1) for name, path in paths.items()}


def losses(options: argparse.Namespace, compiled: Callable) -> Contenders:
    """Forward and backward through the head."""
    like = {"device": DEVICE, "dtype": precision()}
    hidden = torch.randn(options.rows, options.width, **like).requires_grad_()
    weight = torch.randn(options.vocabulary, options.width, **like).mul_(0.02).requires_grad_()
    targets = torch.randint(options.vocabulary, (options.rows,), device=DEVICE)
    ones = torch.ones(options.rows, device=DEVICE)

    def eager(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy((hidden @ weight.T).float(), targets, reduction="sum")

    def ours(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        launch = cross_entropy.launch
        return cross_entropy.linear_cross_entropy(hidden, weight, None, targets, ones, row_loss=launch)

    def liger(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        return LigerFusedLinearCrossEntropyLoss(reduction="sum")(weight, hidden, targets)

    paths = {"dstrain": ours, "eager": eager, "torch.compile": compiled(eager)}
    paths |= {"liger": liger} if importlib.util.find_spec("liger_kernel") else {}
    return {
        name: lambda path=path: torch.autograd.grad(path(hidden, weight), (hidden, weight))
        for name, path in paths.items()
    }


def products(options: argparse.Namespace, compiled: Callable) -> Contenders:
    """On one chunk of logits. dstrain's overwrites its inputs, whose values do not change its time."""
    rows = max(1, options.rows // 4)
    logits, moves = torch.randn(2, rows, options.vocabulary, device=DEVICE, dtype=precision())
    targets = torch.randint(options.vocabulary, (rows,), device=DEVICE)
    weights = torch.rand(rows, device=DEVICE)

    def eager(logits: torch.Tensor, moves: torch.Tensor) -> tuple[torch.Tensor, ...]:
        p, move, scale = logits.float().softmax(1), moves.float(), weights[:, None]
        grad = scale * p.scatter_add(1, targets[:, None], -torch.ones_like(scale))
        product = scale * p * (move - (p * move).sum(1, keepdim=True))
        return grad.to(logits.dtype), product.to(logits.dtype), (grad * move).sum(1)

    ours = partial(cross_entropy_hessian.launch, targets=targets, weights=weights, softcap=None)
    paths = {"dstrain": ours, "eager": eager, "torch.compile": compiled(eager)}
    return {name: partial(path, logits, moves) for name, path in paths.items()}


def terms(options: argparse.Namespace, compiled: Callable) -> Contenders:
    vectors = [torch.randn(options.shard, device=DEVICE) for _ in range(3)]
    paths = {"dstrain": neumann.launch, "eager": neumann.eager, "torch.compile": compiled(neumann.eager)}
    return {name: partial(path, *vectors, 1e-5, 1) for name, path in paths.items()}


def attentions(options: argparse.Namespace, compiled: Callable) -> Contenders:
    """Forward and backward over both copies of one example, in block diffusion with blocks of 16."""
    bounds = range_attention.block_diffusion_bounds(options.rows, block_size=16)
    ranges, mask = range_attention.KeyRanges(bounds, DEVICE), range_attention.visible(bounds.to(DEVICE))
    head_width = min(128, options.width)
    shape = len(bounds), options.width // head_width, head_width
    *inputs, upstream = (
        torch.randn(shape, device=DEVICE, dtype=precision()).requires_grad_() for _ in range(4)
    )

    def dense(*inputs: torch.Tensor) -> torch.Tensor:
        return sdpa(*(states.transpose(0, 1)[None] for states in inputs), attn_mask=mask)[0].transpose(0, 1)

    paths = {
        "dstrain": partial(range_attention.range_attention, ranges=ranges, scale=None),
        "dense SDPA": dense,
    }
    return {
        name: lambda path=path: torch.autograd.grad(path(*inputs), inputs, upstream)
        for name, path in paths.items()
    }


KERNELS = {
    masking: masks,
    cross_entropy: losses,
    cross_entropy_hessian: products,
    neumann: terms,
    range_attention: attentions,
}

if __name__ == "__main__":
    main()
