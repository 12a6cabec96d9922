"""Sparse attention on the simulated GPU."""

import pytest
import torch

from dstrain.kernels import range_attention as sparse
from dstrain.kernels.self_check import usable
from tests.pretended.events import counted
from tests.pretended.launch import on_pretended_gpus

pytest.importorskip("triton")


def attend_on_the_other_gpu(ranks):
    device = torch.device("cuda", 1 - ranks.device.index)
    states = torch.ones(20, 2, 4, device=device, dtype=torch.bfloat16, requires_grad=True)
    with counted() as events:
        ranges = sparse.KeyRanges(sparse.block_diffusion_bounds(10, 4), device)
        sparse.range_attention(states, states, states, ranges, None).sum().backward()
    queries = states, states.float(), states.half(), states.cpu(), states.new_empty(1, 1, 257)
    return {
        "events": events,
        "fits": [sparse.fits(query) for query in queries],
        "usable": usable("sparse attention", sparse.self_check, device),
    }


def test_the_kernels_run_on_the_gpu_of_their_tensors_without_a_wait():
    results = on_pretended_gpus(
        "tests.kernels.test_range_attention_pretended:attend_on_the_other_gpu", ranks=1
    )
    assert results["usable"] and results["fits"] == [True, True, False, False, False]
    assert "wait" not in results["events"]
    for name in ("forward", "query_gradient", "key_gradient"):
        assert results["events"][f"kernel range_{name}_kernel"] == 1
