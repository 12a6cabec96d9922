"""The CUDA path: NCCL, bf16, both Triton kernels and variable-length attention."""

import pytest
import torch

from dstrain.data.batches import MicroBatch
from dstrain.data.example import Example
from tests import tiny
from tests.launching import train_each
from tests.loading import untrained
from tests.methods.diffusion.reference import PlainDiffusion
from tests.reference import logged

pytestmark = pytest.mark.gpu


def test_a_gpu_run_follows_the_reference(make_config, tmp_path):
    configs = [
        make_config(
            tmp_path / f"{name}-{precision}",
            f"deepspeed={name}",
            f"train.precision={precision}",
            "train.lr=1e-3",
        )
        for name in ("zero3", "zero3_offload", "zero3_resident")
        for precision in ("fp32", "auto")
    ]
    expected = PlainDiffusion(configs[0]).trace().losses
    for config, outcome in zip(configs, train_each(configs, min(2, torch.cuda.device_count())), strict=True):
        tolerance = 1e-4 if config.train.precision == "fp32" else 3e-2
        assert logged(outcome.output, "loss") == pytest.approx(expected, rel=tolerance)


def test_a_micro_batch_never_waits_for_the_device(make_config):
    method, network = untrained(make_config("unused"), "cuda", torch.bfloat16)
    batch = MicroBatch(method.layout([Example(**row) for row in tiny.make_rows(8)]), list(range(8)), 0, 1)
    network.requires_grad_()
    method.loss(network, batch)  # the self-checks do wait, once
    method.prepare_batches([batch], network.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = method.loss(network, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses["tokens"].isfinite()
