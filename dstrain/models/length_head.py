"""The length head, which predicts a response's length from the prompt's hidden states."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.distributed.devices import to_device
from dstrain.models.attention.packed import attend
from dstrain.models.attention.packing import Packing


def span_means(states: Tensor, packing: Packing) -> Tensor:
    """Average packed `states` over each span: [tokens, width] -> [spans, width].

    It uses a matmul which, unlike a scatter, is deterministic on a GPU.

    Example:
        >>> span_means(torch.tensor([[1.0], [3.0], [5.0]]), Packing([2, 1], torch.device("cpu"))).tolist()
        [[2.0], [5.0]]
    """
    span, lengths = to_device(packing.span, states.device), to_device(packing.lengths, states.device)
    members = span == torch.arange(len(lengths), device=states.device)[:, None]
    return members.to(states.dtype) @ states / lengths[:, None].to(states.dtype)


class LengthHead(nn.Module):
    """Predicts a response's length with one Transformer layer, a mean over the prompt, and a classifier.

    Class c stands for length c + 1. `heads` is the number of attention heads, and `inner_width` is the hidden
    width of both MLPs.
    """

    def __init__(self, width: int, heads: int, inner_width: int, classes: int) -> None:
        super().__init__()
        self.head_count = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, inner_width), nn.GELU(), nn.Linear(inner_width, width)
        )
        self.final_norm = nn.LayerNorm(width)
        self.classifier = nn.Sequential(
            nn.Linear(width, inner_width), nn.Tanh(), nn.Linear(inner_width, classes)
        )

    def forward(self, states: Tensor, *, packing: Packing) -> Tensor:
        """Map the packed prompts' hidden states, [tokens, width], to fp32 logits, [prompts, classes]."""
        projected = self.query_key_value(self.attention_norm(states))
        query, key, value = projected.unflatten(1, (3, self.head_count, -1)).unbind(1)
        states = states + self.attention_output(attend(query, key, value, packing).flatten(1))
        states = states + self.feed_forward(states)
        summary = span_means(self.final_norm(states), packing)
        return self.classifier(summary + _length_code(packing, summary)).float()


def _length_code(packing: Packing, like: Tensor) -> Tensor:
    """Return a sinusoidal code of each prompt's log length: the best single cue, which a mean hides."""
    width = like.shape[1]
    frequencies = torch.linspace(0.1, 8.0, width // 2, device=like.device)
    angles = to_device(packing.lengths, like.device).log()[:, None] * frequencies
    return F.pad(torch.cat([angles.sin(), angles.cos()], 1), (0, width % 2)).to(like.dtype)
