"""The kernels compile for A100 and H100 cards, and sparse attention for the L40 too. That needs no GPU."""

import pytest

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from dstrain.kernels import (  # noqa: E402
    cross_entropy_hessian_triton,
    cross_entropy_triton,
    masking_triton,
    neumann_triton,
    range_attention,
    range_attention_triton,
)

SHARED_KIB = {80: 163, 89: 99, 90: 227}
"""The most shared memory that a program can have on an A100, an L40 and an H100."""


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture(autouse=True)
def _cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def assert_compiles(kernel, types, capability, num_warps=4, num_stages=3, **constants):
    """`types` are those of the arguments that are not constants, in order."""
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    # As in a real launch. Only aligned loads are prefetched, which takes shared memory.
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(types) if name[0] == "*"}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": num_warps, "num_stages": num_stages},
    )
    assert compiled.metadata.shared <= SHARED_KIB[capability] * 1024
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    assert f".target sm_{capability}" in compiled.asm["ptx"]


@pytest.mark.parametrize("seed_type", ["i32", "i64"])
def test_masking(capability, seed_type):
    pointers = ["*i64", "*u1", *["*i64"] * 5, "*fp32", "*i64", "*fp32", "*i64", "*i64"]
    types = [*pointers, "i32", "i32", seed_type, "i32"]
    options = {"num_warps": masking_triton.WARPS, "BLOCK": masking_triton.BLOCK}
    assert_compiles(masking_triton.mask_kernel, types, capability, **options)


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize(("dtype", "vocabulary"), [("bf16", 250_880), ("fp32", 250_002), ("bf16", 131)])
def test_cross_entropy(capability, dtype, vocabulary, softcap):
    types = [f"*{dtype}", "*i64", "*fp32", "*fp32", "*fp32", "i32"]
    options = cross_entropy_triton.launch_options(vocabulary, softcap)
    assert_compiles(cross_entropy_triton.row_loss_kernel, types, capability, **options)


@pytest.mark.parametrize(("dtype", "vocabulary", "softcap"), [("bf16", 250_880, None), ("fp32", 131, 30.0)])
def test_cross_entropy_hessian(capability, dtype, vocabulary, softcap):
    types = [f"*{dtype}", f"*{dtype}", "*i64", "*fp32", "*fp32", "i32", "i32"]
    options = cross_entropy_hessian_triton.launch_options(vocabulary, softcap)
    assert_compiles(cross_entropy_hessian_triton.row_product_kernel, types, capability, **options)


@pytest.mark.parametrize("size_type", ["i32", "i64"])
def test_neumann(capability, size_type):
    types = [*["*fp32"] * 4, size_type, "fp32", "fp32"]
    assert_compiles(neumann_triton.advance_kernel, types, capability, BLOCK=neumann_triton.BLOCK)


@pytest.mark.parametrize(
    ("capability", "dtype", "width"),
    [
        (80, "bf16", 80),
        (89, "bf16", 256),
        (89, "fp32", 128),
        (89, "fp32", 256),
        (90, "bf16", 4),
        (90, "bf16", 64),
        (90, "bf16", 128),
    ],
)
def test_range_attention(capability, dtype, width):
    states, rest = f"*{dtype}", [*["*i32"] * 3, *["i32"] * 3, "fp32"]
    backward = [*[states] * 4, "*fp32", "*fp32", states, states, *rest]
    options = range_attention_triton.launch_options(width, itemsize=int(dtype[2:]) // 8)
    for kernel, types in (
        (range_attention_triton.range_forward_kernel, [*[states] * 4, "*fp32", *rest]),
        (range_attention_triton.range_query_gradient_kernel, backward),
        (range_attention_triton.range_key_gradient_kernel, backward),
    ):
        assert_compiles(kernel, types, capability, TILE=range_attention.TILE, **options)
