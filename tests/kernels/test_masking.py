import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dstrain.kernels import masking
from dstrain.kernels.philox import RANGE, random_words
from tests.kernels.interpreter import on_every_path, on_triton_devices
from tests.reference import philox

words = st.integers(0, RANGE - 1)


def random_noise(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    spans, tokens = len(lengths), sum(lengths)
    noise = masking.MaskSpec(
        maskable=torch.rand(tokens, generator=generator) < 0.8,
        position=torch.cat([torch.arange(length) for length in lengths]),
        span=torch.arange(spans).repeat_interleave(torch.tensor(lengths)),
        example=torch.randint(RANGE, (spans,), generator=generator),
        stream=torch.randint(3, (spans,), generator=generator),
        threshold=torch.randint(RANGE, (spans,), generator=generator),
        weight=torch.rand(spans, generator=generator) + 0.1,
    )
    return torch.randint(10, 1000, (tokens,), generator=generator), noise


def run(path, device, ids, noise, *keys):
    results = getattr(masking, path)(
        ids.to(device), masking.MaskSpec(*(part.to(device) for part in noise)), *keys
    )
    return [result.cpu() for result in results]


def test_the_reference_generator_gives_the_published_vectors():
    assert philox(0, 0, 0, 0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert philox(2**64 - 1, *[RANGE - 1] * 4) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@given(st.integers(0, 2**63 - 1), words, words, words, words)
def test_random_words_are_philox(seed, step, example, position, stream):
    assert (
        random_words(seed, step, example, position, stream)
        == philox(seed, step, example, position, stream)[0]
    )


@on_every_path
def test_masks_follow_the_float64_reference(path, device):
    ids, noise = random_noise([40, 1, 23])
    noised, weights, *_ = run(path, device, ids, noise, 4, 9, 12)
    for token, span in enumerate(noise.span.tolist()):
        draw = (
            philox(9, 12, int(noise.example[span]), int(noise.position[token]), int(noise.stream[span]))[0]
            / RANGE
        )
        masked = noise.maskable[token] and draw < int(noise.threshold[span]) / RANGE
        assert (noised[token], weights[token]) == ((4, noise.weight[span]) if masked else (ids[token], 0))


@on_triton_devices
@pytest.mark.parametrize(
    ("lengths", "seed", "step"),
    [([1], 0, 0), ([1024], 1, 1), ([700, 325, 3, 1100], 16, 10**6), ([5] * 30, RANGE - 1, 2**31 + 5)],
)
def test_the_kernel_and_its_eager_form_agree_bit_for_bit(device, lengths, seed, step):
    ids, noise = random_noise(lengths)
    expected = masking.select(*masking.eager(ids, noise, 250_001, seed, step))
    torch.testing.assert_close(
        run("launch", device, ids, noise, 250_001, seed, step), list(expected), rtol=0, atol=0
    )


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(0, 99))
def test_the_scored_positions_are_those_with_a_weight(lengths, seed):
    masked = masking.mask_and_select(*random_noise(lengths, seed), 4, seed, 1)
    positions = masked.weights.nonzero().flatten().tolist()
    assert masked.scored_count == len(positions)
    assert masked.scored.tolist() == positions + [0] * (sum(lengths) - len(positions))


@on_every_path
def test_the_lowest_rate_masks_nothing_and_the_highest_all(path, device):
    ids, noise = random_noise([50, 50])
    _, weights, *_ = run(path, device, ids, noise._replace(threshold=torch.tensor([0, RANGE])), 4, 0, 1)
    assert torch.equal(weights > 0, noise.maskable & (noise.span == 1))


@on_triton_devices
def test_the_self_check_passes(device):
    masking.self_check(device)
    ids, noise = random_noise([9])
    assert torch.equal(
        run("mask_tokens", device, ids, noise, 4, 0, 1)[0], masking.eager(ids, noise, 4, 0, 1)[0]
    )
