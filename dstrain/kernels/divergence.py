"""Cross-entropy plus the KL divergence to a reference model, holding a chunk of both models' logits."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.kernels.cross_entropy import CHUNK_BYTES, cap_in_place, linear_loss


class Head(NamedTuple):
    """An LM head and its input, whose logits are `F.linear(hidden, weight, bias)`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


def cross_entropy_and_divergence(
    head: Head,
    reference: Head,
    targets: Tensor,
    token_weights: Tensor,
    kl_weight: float,
    *,
    softcap: float | None = None,
    chunk_bytes: int = CHUNK_BYTES // 8,  # several float32 copies of a chunk are alive at once
) -> tuple[Tensor, Tensor]:
    """Return the sum over tokens of w * (CE + kl_weight * KL(head || reference)), and that of w * KL alone.

    w is `token_weights`. The first sum has a gradient for `head` only. The second is for reporting, and has
    none. `targets`, `softcap` and `chunk_bytes` are as in `linear_cross_entropy`.
    """
    exact = torch.promote_types(head.weight.dtype, torch.float32)
    divergences = torch.zeros_like(token_weights, dtype=exact)

    def row_loss(logits: Tensor, targets: Tensor, weights: Tensor, hidden: Tensor, kl: Tensor) -> Tensor:
        ours, theirs = logits.to(exact), F.linear(hidden, reference.weight, reference.bias).to(exact)
        slope = cap_in_place(ours, softcap) if softcap else 1.0
        if softcap:
            cap_in_place(theirs, softcap)
        log_p = ours.log_softmax(1)
        log_ratio = log_p - theirs.log_softmax(1)
        cross_entropy = -log_p.gather(1, targets[:, None]).squeeze(1)
        p = log_p.exp_()
        kl.copy_((p * log_ratio).sum(1))
        # With respect to a logit, CE's derivative is p - onehot, and KL's is p * (log_ratio - KL).
        grad = log_ratio.sub_(kl[:, None]).mul_(kl_weight).add_(1).mul_(p)
        grad.scatter_add_(1, targets[:, None], -torch.ones_like(kl[:, None]))
        logits.copy_(grad.mul_(weights[:, None]).mul_(slope))
        return weights * (cross_entropy + kl_weight * kl)

    labels = (targets, token_weights, reference.hidden.detach(), divergences)
    total = linear_loss(head.hidden, head.weight, head.bias, labels, row_loss, chunk_bytes)
    return total, (token_weights * divergences).sum()
