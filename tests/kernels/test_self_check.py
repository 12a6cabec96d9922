import logging
from unittest import mock

import torch

from dstrain.kernels import self_check

GPU = torch.device("cuda", 0)


def test_a_kernel_that_fails_is_tried_once_and_warned_of_once():
    check = mock.Mock(side_effect=RuntimeError("no C compiler"))
    with mock.patch.object(logging.getLogger("dstrain.kernels.self_check"), "warning") as warning:
        assert [self_check.usable("demo", check, GPU) for _ in range(3)] == [False] * 3
    assert (check.call_count, warning.call_count) == (1, 1)
    assert "no C compiler" in warning.call_args.args[0]


def test_a_missing_compiler_gets_its_remedy_and_a_wrong_result_does_not():
    for error in ("Failed to find C compiler.", "Command '['/usr/bin/gcc', 'main.c']' returned 1"):
        assert "module load gcc" in self_check.explain(RuntimeError(error))
    assert self_check.explain(AssertionError("not close")) == "AssertionError: not close"


def test_the_tests_use_the_triton_that_the_pinned_torch_brings(pytestconfig):
    pins = (pytestconfig.rootpath / "constraints.txt").read_text().split()
    assert {"torch==2.13.0", "triton==3.7.1"} <= set(pins)


def test_a_kernel_that_passes_is_used_on_a_gpu_only():
    check = mock.Mock()
    assert not self_check.usable("demo", check, torch.device("cpu"))
    assert self_check.usable("demo", check, GPU)
    check.assert_called_once_with(GPU)
