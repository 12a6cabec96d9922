"""Choose or score a token at each position from its hidden state, holding a chunk of logits at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.models.network import Network

_CHUNK_LOGITS = 1 << 26


def _chunks(features: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    size = max(1, _CHUNK_LOGITS // len(weight))
    for rows in (slice(start, start + size) for start in range(0, max(len(features), 1), size)):
        yield rows, F.linear(features[rows], weight, bias).float()


def log_probabilities(network: Network, hidden: Tensor, targets: Tensor) -> Tensor:
    """Return the log-probability of each of `targets` [positions], from `hidden` [positions, width].

    The softmax is over every row of the network's LM head: unlike in `TokenChooser`, no token is banned.
    """
    columns = network.vocabulary.rows(targets)

    def score(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        chunks = _chunks(features, weight, bias)
        return -torch.cat(
            [F.cross_entropy(logits, columns[rows], reduction="none") for rows, logits in chunks]
        )

    return network.through_head(hidden, score)


class TokenChooser:
    """Picks tokens, greedily or by sampling, among those that may be written in answer to each of `prompts`.

    That is every token but `banned`. After training on a trimmed vocabulary it is only the trained ones. Once
    an export has restored the full table, the prompt's own tokens are allowed too, so that a new name can be
    copied.
    """

    def __init__(self, network: Network, prompts: Sequence[np.ndarray], banned: Sequence[int]) -> None:
        self._network = network
        vocabulary = network.vocabulary
        self._ids = vocabulary.kept if len(vocabulary.kept) else None
        self._rows: Tensor | None = None
        self._foreign: Tensor | None = None
        kept = vocabulary.kept.cpu().numpy()
        self._banned = kept.searchsorted(banned).tolist() if len(kept) else banned
        if len(kept) and not vocabulary.trimmed:
            extra = np.setdiff1d(np.concatenate(prompts), kept)
            self._ids = self._rows = torch.as_tensor(np.concatenate([kept, extra]), device=network.device)
            foreign = np.stack([~np.isin(extra, prompt) for prompt in prompts])
            self._foreign = torch.as_tensor(foreign, device=network.device)

    def choose(
        self, hidden: Tensor, prompt: Tensor, temperature: float = 0.0, draws: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return each position's token id, and its log-probability among the allowed ones at temperature 1.

        Args:
            hidden: [positions, width], the last hidden states.
            prompt: [positions], each position's index in `prompts`.
            temperature: The sampling temperature, which must be above 0 if there are `draws`.
            draws: [positions], uniform numbers in [0, 1) that pick the tokens by inverse CDF. None takes the
                likeliest tokens.
        """

        def choose(features: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
            if self._rows is not None:
                weight, bias = weight[self._rows], None if bias is None else bias[self._rows]
            columns, scores = [], []
            for rows, logits in _chunks(features, weight, bias):
                for banned in self._banned:
                    logits[:, banned] = -torch.inf
                if self._foreign is not None:
                    first_extra = len(weight) - self._foreign.shape[1]
                    logits[:, first_extra:].masked_fill_(self._foreign[prompt[rows]], -torch.inf)
                highest, column = logits.max(1, keepdim=True)
                logits -= highest
                if draws is not None:
                    cumulative = (logits / temperature).softmax(1).cumsum(1)
                    # A quantile in (0, 1] never lands on a token of probability zero.
                    quantile = (1 - draws[rows, None]).float() * cumulative[:, -1:]
                    column = torch.searchsorted(cumulative, quantile)
                columns.append(column.squeeze(1))
                scores.append(logits.gather(1, column).squeeze(1) - logits.exp_().sum(1).log())
                del logits  # or two chunks would be alive during the next matmul
            chosen = torch.cat(columns)
            return chosen if self._ids is None else self._ids[chosen], torch.cat(scores)

        return self._network.through_head(hidden, choose)
