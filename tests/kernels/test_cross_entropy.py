import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from dstrain.kernels import cross_entropy
from dstrain.kernels.cross_entropy import linear_cross_entropy
from dstrain.kernels.divergence import Head, cross_entropy_and_divergence
from tests.kernels.interpreter import on_every_path, on_triton_devices


def make_inputs(rows, vocabulary, dtype=torch.float32, device="cpu", width=12):
    generator = torch.Generator().manual_seed(rows + vocabulary)
    shapes = [(rows, width), (vocabulary, width), (vocabulary,)]
    tensors = [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]
    targets = torch.randint(vocabulary, (rows,), generator=generator)
    weights = torch.rand(rows, generator=generator) * (torch.arange(rows) % 4 != 1)
    return tensors, [targets.to(device), weights.to(device)]


def in_float64(tensors):
    return [t if t is None else t.detach().double().requires_grad_(t.requires_grad) for t in tensors]


def plain_loss(hidden, weight, bias, targets, weights, smoothing=0.0):
    losses = F.cross_entropy(
        F.linear(hidden, weight, bias), targets, reduction="none", label_smoothing=smoothing
    )
    return (losses * weights).sum()


def assert_same(loss, tensors, expected, exact_tensors, tolerance=1e-5):
    (3 * loss).backward()
    (3 * expected).backward()
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance, abs=1e-6)
    for tensor, exact in zip(tensors, exact_tensors, strict=True):
        if exact is not None and exact.grad is not None:
            assert (tensor.grad - exact.grad).norm() <= tolerance * exact.grad.norm() + 1e-6
        else:
            assert tensor is None or tensor.grad is None


@on_every_path
@pytest.mark.parametrize(("rows", "vocabulary"), [(1, 2), (13, 97), (8, 128), (3, 8192 + 77)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("chunk_rows", [3, 100])
def test_loss_and_gradients_equal_float64(path, device, rows, vocabulary, smoothing, chunk_rows):
    tensors, labels = make_inputs(rows, vocabulary, device=device)
    options = {"chunk_bytes": 4 * vocabulary * chunk_rows, "row_loss": getattr(cross_entropy, path)}
    loss, exact = linear_cross_entropy(*tensors, *labels, smoothing, **options), in_float64(tensors)
    assert_same(loss, tensors, plain_loss(*exact, *labels, smoothing), exact)


@on_every_path
@pytest.mark.parametrize("head", ["frozen", "without bias", "tied"])
def test_other_heads(path, device, head):
    tensors, labels = make_inputs(9, 31, device=device)
    if head == "frozen":
        tensors[1:] = [tensor.detach() for tensor in tensors[1:]]
    if head == "without bias":
        tensors[2] = None
    exact = in_float64(tensors)

    def inputs(hidden, weight, bias):
        return hidden + weight[labels[0].flip(0)] if head == "tied" else hidden, weight, bias

    loss = linear_cross_entropy(*inputs(*tensors), *labels, row_loss=getattr(cross_entropy, path))
    assert_same(loss, tensors, plain_loss(*inputs(*exact), *labels), exact)


@on_every_path
@pytest.mark.parametrize("spread", [1, 200])
def test_soft_capped_logits(path, device, spread):
    tensors, (targets, weights) = make_inputs(9, 131, device=device)
    tensors[0].data *= spread
    exact, row_loss = in_float64(tensors), getattr(cross_entropy, path)
    loss = linear_cross_entropy(*tensors, targets, weights, 0.1, softcap=4.0, row_loss=row_loss)
    losses = F.cross_entropy(
        4 * (F.linear(*exact) / 4).tanh(), targets, reduction="none", label_smoothing=0.1
    )
    assert_same(loss, tensors, (losses * weights).sum(), exact, tolerance=1e-4)


def test_each_tokens_loss_over_several_of_the_cpus_blocks():
    tensors, (targets, _) = make_inputs(9, 300_000)
    expected = F.cross_entropy(F.linear(*tensors), targets, reduction="none")
    torch.testing.assert_close(
        cross_entropy.token_cross_entropies(*tensors, targets), expected, rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("chunk_rows", [2, 100])
def test_the_divergence_to_a_reference_head(chunk_rows):
    tensors, (targets, weights) = make_inputs(9, 31)
    reference, exact = [tensor.detach().flip(0) for tensor in tensors], in_float64(tensors)
    loss, divergence = cross_entropy_and_divergence(
        Head(*tensors), Head(*reference), targets, weights, 0.7, chunk_bytes=4 * 31 * chunk_rows
    )
    ours, theirs = F.linear(*exact).log_softmax(1), F.linear(*in_float64(reference)).log_softmax(1)
    expected = weights.double() @ F.kl_div(theirs, ours, log_target=True, reduction="none").sum(1)
    assert divergence.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same(loss, tensors, plain_loss(*exact, targets, weights) + 0.7 * expected, exact)


@on_every_path
def test_smoothing_can_have_weights_of_its_own(path, device):
    tensors, labels = make_inputs(9, 31, device=device)
    other, exact = labels[1].flip(0) + 1, in_float64(tensors)
    loss = linear_cross_entropy(*tensors, *labels, 0.3, other, row_loss=getattr(cross_entropy, path))
    expected = 0.7 * plain_loss(*exact, *labels) + 0.3 * plain_loss(*exact, labels[0], other, smoothing=1.0)
    assert_same(loss, tensors, expected, exact)


@on_every_path
@pytest.mark.parametrize("rows", [0, 5])
def test_nothing_to_score_gives_zeros(path, device, rows):
    tensors, (targets, weights) = make_inputs(rows, 31, device=device)
    loss = linear_cross_entropy(*tensors, targets, 0 * weights, 0.1, row_loss=getattr(cross_entropy, path))
    loss.backward()
    assert loss == 0
    assert not any(tensor.grad.any() for tensor in tensors)


@on_every_path
def test_huge_logits_stay_finite(path, device):
    tensors, labels = make_inputs(6, 50, device=device)
    tensors[0].data *= 200
    loss, exact = (
        linear_cross_entropy(*tensors, *labels, row_loss=getattr(cross_entropy, path)),
        in_float64(tensors),
    )
    assert_same(loss, tensors, plain_loss(*exact, *labels), exact, tolerance=1e-4)


@on_every_path
def test_bf16(path, device):
    tensors, labels = make_inputs(9, 200, torch.bfloat16, device)
    loss = linear_cross_entropy(
        *tensors, *labels, 0.1, chunk_bytes=1600, row_loss=getattr(cross_entropy, path)
    )
    exact = in_float64(tensors)
    assert_same(loss, tensors, plain_loss(*exact, *labels, 0.1), exact, tolerance=4e-2)


def test_bf16_accumulates_in_fp32():
    """600 equal chunks: a sum kept in bf16 would stop growing at 256 of them."""
    (hidden, weight, bias), labels = make_inputs(1, 16, torch.bfloat16)
    tensors = [hidden.detach().repeat(600, 1).requires_grad_(), weight, bias]
    labels, exact = [label.repeat(600) for label in labels], in_float64(tensors)
    loss = linear_cross_entropy(*tensors, *labels, chunk_bytes=1)
    assert_same(loss, tensors, plain_loss(*exact, *labels), exact, tolerance=4e-2)


def test_no_tensor_is_larger_than_a_chunk():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    tensors, labels = make_inputs(400, 1000)
    with Largest() as largest:
        linear_cross_entropy(*tensors, *labels, chunk_bytes=4 * 20 * 1000).backward()
    assert largest.size == 20 * 1000


@on_triton_devices
def test_the_kernel_finds_rows_past_two_to_the_31(device):
    """The rows are far apart in a buffer that is otherwise never touched."""
    buffer = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device)
    logits = buffer.as_strided((3, 50), (2**30, 1)).normal_()
    labels = [torch.tensor(values, device=device) for values in ([7, 8, 9], [1.0, 2.0, 3.0], [0.0, 0.1, 0.2])]
    expected_grad = logits.clone(memory_format=torch.contiguous_format)
    torch.testing.assert_close(
        cross_entropy.launch(logits, *labels), cross_entropy.eager(expected_grad, *labels)
    )
    torch.testing.assert_close(logits, expected_grad)


@on_triton_devices
def test_the_self_check_passes_and_can_fail(device, monkeypatch):
    cross_entropy.self_check(device)
    launch = cross_entropy.launch
    monkeypatch.setattr(
        cross_entropy, "launch", lambda *arguments, **options: 1.01 * launch(*arguments, **options)
    )
    with pytest.raises(AssertionError):
        cross_entropy.self_check(device)
