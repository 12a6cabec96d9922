"""Training in plain PyTorch, one example at a time: no DeepSpeed, no packing, no fused kernel."""

from dataclasses import dataclass

import pytest
import torch

from dstrain.checkpoint.shards import Checkpoint
from dstrain.runs.folder import open_run
from dstrain.runs.jsonl import read_jsonl
from dstrain.storage.tensors import read_whole


def philox(seed, *counter):
    """Philox4x32-10 on Python's integers, as its paper states it. Returns the four words."""
    key, words = [seed % 2**32, seed // 2**32], list(counter)
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * words[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * words[2], 2**32)
        words = [high1 ^ words[1] ^ key[0], low1, high0 ^ words[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return words


@dataclass
class Trace:
    losses: list
    grad_norms: list
    moments: dict
    """Adam's first moment after the last step: a weighted sum of every step's clipped gradient."""
    weights: dict


def train_plainly(parameters, step_loss, rates, train):
    """`parameters` maps dstrain's names to tensors, and `step_loss(step)` gives a step's whole loss."""
    groups = [
        {"params": [p for p in parameters.values() if p.dim() > 1], "weight_decay": train.weight_decay},
        {"params": [p for p in parameters.values() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=train.betas, eps=train.eps)
    losses, norms = [], []
    for step, rate in enumerate(rates, 1):
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad(set_to_none=False)
        loss = step_loss(step)
        loss.backward()
        norms.append(
            torch.nn.utils.clip_grad_norm_(parameters.values(), train.max_grad_norm or torch.inf).item()
        )
        losses.append(loss.item())
        optimizer.step()
    moments = {name: optimizer.state[p]["exp_avg"] for name, p in parameters.items()}
    return Trace(losses, norms, moments, {name: p.detach() for name, p in parameters.items()})


def saved_tensors(run, kind="weight", step=None):
    """The whole tensors in a run's checkpoint, by default its last."""
    folder = open_run(run)
    path = folder.checkpoint(step or folder.checkpoint_steps()[-1])
    source = Checkpoint.open(path).source(kind)
    return {name: read_whole(source, name).clone() for name in source.shapes}


def logged(run, key):
    return [line.get(key) for line in read_jsonl(open_run(run).metrics)]


def assert_close_overall(actual, expected, tolerance=1e-4):
    """Each tensor is within `tolerance` of its own norm, or of a thousandth of the norm of all."""
    assert actual.keys() == expected.keys()
    floor = 1e-3 * torch.stack([tensor.norm() for tensor in expected.values()]).norm()
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() <= tolerance * max(tensor.norm(), floor), name


def assert_run_matches(run, trace, tolerance=1e-4):
    assert logged(run, "loss") == pytest.approx(trace.losses, rel=tolerance)
    assert logged(run, "grad_norm") == pytest.approx(trace.grad_norms, rel=tolerance)
    assert_close_overall(saved_tensors(run, "exp_avg"), trace.moments, tolerance)
    assert_close_overall(saved_tensors(run), trace.weights, tolerance)
