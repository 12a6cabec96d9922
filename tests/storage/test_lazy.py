"""Lazy tensors give what real ones would, and read only the rows that are needed."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dstrain.storage.lazy import LazySource, lazy_tensor

PROGRAMS = [
    lambda a, b, c: torch.cat([torch.stack([a, b]), torch.stack([c, a])], dim=1),
    lambda a, b, c: torch.stack([a, b, c], dim=-1),
    lambda a, b, c: torch.cat([a, torch.ones(2, 6), b]),
    lambda a, b, c: torch.cat([a, b, c]).split([3, 7, 2])[1],
    lambda a, b, c: torch.stack([a, b, c]).chunk(2, dim=-2)[1].contiguous().chunk(3)[2].squeeze(0),
    lambda a, b, c: torch.stack([a, b, c]).transpose(1, 2).contiguous(),
    lambda a, b, c: a.reshape(2, 2, 6).transpose(0, 1).reshape(4, 6),
    lambda a, b, c: torch.stack([a, b]).unbind(1)[2][:, 1:],
    lambda a, b, c: a[1, 2],
]


class Counted:
    """A source that counts the elements that are read from it."""

    def __init__(self, count):
        self.tensors = {str(index): torch.arange(24.0).view(4, 6) + 100 * index for index in range(count)}
        self.shapes, self.elements = dict.fromkeys(self.tensors, (4, 6)), 0

    def read(self, name, start, stop):
        self.elements += stop - start
        return self.tensors[name].flatten()[start:stop]


@given(st.sampled_from(PROGRAMS), st.data())
def test_any_slice_is_that_of_the_eager_result(program, data):
    source = Counted(3)
    expected = program(*source.tensors.values())
    lazy = LazySource({"result": program(*(lazy_tensor(source, name) for name in source.shapes))})
    assert (lazy.shapes["result"], source.elements) == (expected.shape, 0)
    start = data.draw(st.integers(0, math.prod(expected.shape)))
    stop = data.draw(st.integers(start, math.prod(expected.shape)))
    assert torch.equal(lazy.read("result", start, stop), expected.flatten()[start:stop])


def test_one_expert_is_read_to_fuse_it_and_to_split_it_again():
    source = Counted(16)
    tensors = [lazy_tensor(source, name) for name in source.shapes]
    fused = torch.cat([torch.stack(tensors[:8]), torch.stack(tensors[8:])], dim=1)
    lazy = LazySource({"fused": fused.transpose(1, 2), "up": fused.chunk(2, dim=1)[1].chunk(8)[5].squeeze(0)})
    lazy.read("fused", 100, 110)
    assert source.elements == 2 * 24
    assert torch.equal(lazy.read("up", 0, 24), source.tensors["13"].flatten())
    assert source.elements == 4 * 24


def test_a_change_in_place_is_refused():
    with pytest.raises(NotImplementedError, match="in place"):
        torch.zeros(4, 6).copy_(lazy_tensor(Counted(1), "0"))
