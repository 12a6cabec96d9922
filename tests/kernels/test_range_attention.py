import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from dstrain.kernels import range_attention as sparse
from dstrain.kernels.range_attention import TILE, KeyRanges, block_diffusion_bounds, range_attention
from tests.kernels.interpreter import on_triton_devices

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2}


@st.composite
def random_bounds(draw, most_tokens):
    """Neighbouring queries share two ranges, in either order. One may be empty, or even reversed."""
    tokens = draw(st.integers(1, most_tokens) | st.sampled_from([TILE, TILE + 1, 2 * TILE, most_tokens]))
    edge = st.integers(0, tokens) | st.sampled_from([*range(0, tokens, TILE), tokens])
    bounds = torch.empty(tokens, 2, 2, dtype=torch.long)
    for first in sorted({0, *draw(st.lists(edge, max_size=6))}):
        a, b, c, d = sorted(draw(edge) for _ in range(4))
        ranges = [[a, b], [c, d]] if a < b else [[max(0, a - 1), max(1, a)], [d, -3]]
        bounds[first:] = torch.tensor(draw(st.permutations(ranges)))
    return bounds


def mask_of(bounds):
    mask = torch.zeros(len(bounds), len(bounds), dtype=torch.bool)
    for row, ranges in zip(mask, bounds.tolist(), strict=True):
        for start, end in ranges:
            row[start : max(start, end)] = True
    return mask


def reference(query, key, value, bounds, scale):
    states = (part.double().transpose(0, 1) for part in (query, key, value))
    output = F.scaled_dot_product_attention(*states, mask_of(bounds), scale=scale, enable_gqa=True)
    return output.transpose(0, 1).to(query.dtype)


def random_states(tokens, heads=2, key_heads=1, width=8, dtype=torch.float32):
    """A query, a key, a value and the output's gradient. None is contiguous."""
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(count, tokens, width, generator=generator).to(dtype).transpose(0, 1)
        for count in (heads, key_heads, key_heads, heads)
    ]


def output_and_gradients(attend, states, device=CPU):
    *inputs, upstream = (part.detach().to(device).requires_grad_() for part in states)
    output = attend(*inputs)
    return [result.cpu() for result in (output, *torch.autograd.grad(output, inputs, upstream))]


def assert_matches_the_reference(bounds, states, device, scale=None):
    attend = partial(range_attention, ranges=KeyRanges(bounds, device), scale=scale)
    expected = output_and_gradients(partial(reference, bounds=bounds, scale=scale), states)
    tolerance = TOLERANCES[states[0].dtype]
    torch.testing.assert_close(
        output_and_gradients(attend, states, device), expected, rtol=tolerance, atol=tolerance
    )


def listed_tiles(tile_runs):
    runs = tile_runs.runs.tolist()
    return [
        [row, start // TILE]
        for row, own in enumerate(itertools.pairwise(tile_runs.offsets.tolist()))
        for run in runs[slice(*own)]
        for start in range(*run, TILE)
    ]


@given(random_bounds(most_tokens=600))
def test_the_listed_tiles_are_those_with_a_visible_pair(bounds):
    ranges = KeyRanges(bounds, CPU)
    tiles = F.max_pool2d(mask_of(bounds).float()[None], TILE, ceil_mode=True)[0]
    assert listed_tiles(ranges.by_query) == tiles.nonzero().tolist()
    assert listed_tiles(ranges.by_key) == tiles.T.nonzero().tolist()


@pytest.mark.parametrize(("length", "block_size"), [(8192, 1), (8192, 16), (8000, 300)])
def test_a_long_example_lists_about_a_quarter_of_the_tiles(length, block_size):
    ranges = KeyRanges(block_diffusion_bounds(length, block_size), CPU)
    assert 0.25 < len(listed_tiles(ranges.by_query)) / (2 * length / TILE) ** 2 < 0.27


def test_block_diffusion_bounds_follow_the_papers_rule():
    block = torch.arange(11) // 4
    asking, asked = block[:, None], block[None, :]
    clean = torch.cat([asked <= asking, torch.zeros(11, 11, dtype=torch.bool)], 1)
    noisy = torch.cat([asked < asking, asked == asking], 1)
    assert torch.equal(sparse.visible(block_diffusion_bounds(11, 4)), torch.cat([clean, noisy]))


@pytest.mark.parametrize("ranges", [[[1, 1], [1, 0]], [[0, 2], [0, 0]], [[-1, 1], [0, 0]]])
def test_a_query_without_keys_or_a_range_outside_the_sequence_is_refused(ranges):
    with pytest.raises(ValueError, match="must see a key"):
        KeyRanges(torch.tensor([ranges]), CPU)


def test_states_of_the_wrong_shape_are_refused():
    ranges, (query, key, value, _) = KeyRanges(block_diffusion_bounds(3, 2), CPU), random_states(6, 4, 2)
    for states in (query[:5], key[:5], value[:5]), (query[:, :3], key, value), (query, key, value[..., :4]):
        with pytest.raises(ValueError, match="Cannot attend over 6 tokens"):
            range_attention(*states, ranges, None)


@given(random_bounds(most_tokens=150), st.sampled_from([None, 0.7]))
@settings(max_examples=20)
def test_the_eager_form_is_masked_attention(bounds, scale):
    states = random_states(len(bounds), heads=4, key_heads=2, dtype=torch.float64)
    ours, expected = (
        output_and_gradients(partial(attend, bounds=bounds, scale=scale), states)
        for attend in (sparse.eager, reference)
    )
    torch.testing.assert_close(ours, expected)


@on_triton_devices
@given(bounds=random_bounds(most_tokens=200), scale=st.sampled_from([None, 0.7]))
@settings(max_examples=15)
def test_random_ranges_match_the_reference(device, bounds, scale):
    assert_matches_the_reference(bounds, random_states(len(bounds)), device, scale)


@on_triton_devices
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("width", [4, 64, 80, 256])
def test_every_size_of_block_matches_the_reference(device, dtype, width):
    bounds = block_diffusion_bounds(35, 3)
    assert_matches_the_reference(bounds, random_states(len(bounds), 1, 1, width, dtype), device)


@on_triton_devices
def test_packed_examples_with_grouped_heads_match_the_reference(device):
    bounds = torch.cat([block_diffusion_bounds(1, 1), block_diffusion_bounds(45, 16) + 2])
    assert_matches_the_reference(bounds, random_states(len(bounds), heads=6, key_heads=2), device)


@on_triton_devices
def test_queries_hidden_from_whole_tiles_stay_exact_under_large_scores(device):
    """Under a narrow window, most queries see nothing in their first tile."""
    end = torch.arange(1, 151)
    bounds = torch.stack([(end - 3).clamp(min=0), end, end, end], 1).view(-1, 2, 2)
    query, key, value, upstream = random_states(len(bounds), heads=1)
    query[..., 0], key[..., 0] = 20.0, -20.0  # e to the power of any score is 0 in fp32
    assert_matches_the_reference(bounds, [query, key, value, upstream / 10], device)


@on_triton_devices
def test_checkpointing_and_saved_tensor_hooks_change_nothing(device):
    attend = partial(range_attention, ranges=KeyRanges(block_diffusion_bounds(10, 4), device), scale=None)
    states = random_states(20, dtype=torch.bfloat16)
    expected = output_and_gradients(attend, states, device)
    recomputed = output_and_gradients(partial(checkpoint, attend, use_reentrant=False), states, device)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.mT.contiguous(), lambda kept: kept.mT):
        moved = output_and_gradients(attend, states, device)
    torch.testing.assert_close([recomputed, moved], [expected, expected], rtol=0, atol=0)


@on_triton_devices
def test_the_self_check_passes(device):
    sparse.self_check(device)


def test_the_self_check_notices_a_wrong_gradient(monkeypatch):
    def wrong(query, key, value, ranges, scale):
        return sparse.eager(query, 2 * key - key.detach(), value, ranges.bounds, scale)

    monkeypatch.setattr(sparse, "range_attention", wrong)
    with pytest.raises(AssertionError, match=r"item \[2\]"):
        sparse.self_check(CPU)
