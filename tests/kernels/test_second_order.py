"""The cross-entropy's Hessian-vector product, and the Neumann update."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from dstrain.kernels import cross_entropy_hessian, neumann
from dstrain.kernels.cross_entropy_hessian import twice_differentiable_cross_entropy
from tests.kernels.interpreter import on_every_path, on_triton_devices


def draw(tokens, width, vocabulary, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = (tokens, width), (vocabulary, width), (vocabulary,)
    inputs = [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]
    targets = torch.randint(vocabulary, (tokens,), generator=generator)
    return inputs, targets, torch.rand(tokens, generator=generator).to(dtype)


def plain(hidden, weight, bias, targets, token_weights, softcap):
    logits = F.linear(hidden, weight, bias)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    return token_weights @ F.cross_entropy(logits, targets, reduction="none")


def product(loss, inputs, direction):
    gradients = torch.autograd.grad(loss(*inputs), inputs, create_graph=True)
    return torch.autograd.grad(gradients, inputs, direction)


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("head", ["trained", "frozen", "without bias"])
def test_gradgradcheck_passes_on_the_fused_loss(head, softcap):
    (hidden, weight, bias), targets, weights = draw(5, 3, 7)
    inputs = {"frozen": (hidden, weight.detach(), bias.detach()), "without bias": (hidden, weight, None)}
    labels = {"targets": targets, "token_weights": weights, "softcap": softcap}
    loss = partial(twice_differentiable_cross_entropy, **labels, chunk_bytes=2 * 2 * 7 * 8)
    assert torch.autograd.gradcheck(loss, inputs.get(head, (hidden, weight, bias)))
    assert torch.autograd.gradgradcheck(loss, inputs.get(head, (hidden, weight, bias)))


@on_every_path
@pytest.mark.parametrize(("vocabulary", "softcap"), [(131, None), (4100, None), (131, 2.0)])
def test_the_product_equals_float64_double_backward(path, device, vocabulary, softcap):
    inputs, targets, weights = draw(6, 8, vocabulary)
    weights[2] = 0
    direction = [torch.randn_like(part) for part in inputs]
    expected = product(
        partial(plain, targets=targets, token_weights=weights, softcap=softcap), inputs, direction
    )

    fused = partial(
        twice_differentiable_cross_entropy,
        targets=targets.to(device),
        token_weights=weights.to(device, torch.float32),
        softcap=softcap,
        chunk_bytes=4 * 2 * vocabulary * 4,
        row_product=getattr(cross_entropy_hessian, path),
    )
    inputs, direction = ([part.to(device, torch.float32) for part in parts] for parts in (inputs, direction))
    for ours, right in zip(product(fused, inputs, direction), expected, strict=True):
        torch.testing.assert_close(ours.cpu().double(), right, rtol=0, atol=1e-4 * float(right.abs().max()))


def test_the_second_pass_holds_only_a_chunk_of_logits():
    inputs, targets, weights = draw(40, 4, 50, torch.float32)
    seen = []

    def spy(logits, moves, *labels):
        seen.append(logits.nbytes + moves.nbytes)
        return cross_entropy_hessian.eager(logits, moves, *labels)

    labels = {"targets": targets, "token_weights": weights}
    loss = partial(twice_differentiable_cross_entropy, **labels, chunk_bytes=2000, row_product=spy)
    product(loss, inputs, [torch.ones_like(part) for part in inputs])
    assert seen == [2000] * 8


@on_every_path
@pytest.mark.parametrize("size", [1, 2048, 70_001])
def test_the_neumann_update_equals_float64(path, device, size):
    vectors = torch.randn(3, size, generator=torch.Generator().manual_seed(size))
    term, correction, product = (vector.to(device, copy=True) for vector in vectors)
    squares = getattr(neumann, path)(term, correction, product, 0.3, 4)

    before_term, before_correction, before_product = vectors.double()
    expected = before_term - 0.3 * before_product
    torch.testing.assert_close(term.cpu(), expected.float())
    torch.testing.assert_close(correction.cpu(), (before_correction - 1.2 * before_product).float())
    assert float(squares) == pytest.approx(float(expected @ expected), rel=1e-5)
    assert not product.any()


@on_triton_devices
@pytest.mark.parametrize("kernel", [cross_entropy_hessian, neumann], ids=["hessian", "neumann"])
def test_the_self_check_passes_and_catches_a_wrong_kernel(kernel, device, monkeypatch):
    kernel.self_check(device)
    monkeypatch.setattr(kernel, "launch", lambda *inputs: 2 * kernel.eager(*inputs))
    with pytest.raises(AssertionError):
        kernel.self_check(device)
