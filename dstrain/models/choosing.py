"""Choose or score a token at each position from its hidden state, holding a chunk of logits at a time.

With classifier-free guidance, `hidden` holds every position twice: first given the prompt, then without it.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from dstrain.distributed.devices import to_device
from dstrain.models.network import Network

_CHUNK_LOGITS = 1 << 26


def _chunks(
    features: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None, guidance: float
) -> Iterator[tuple[slice, Tensor]]:
    def logits(own: Tensor) -> Tensor:
        plain = F.linear(own, weight, bias).float()
        return softcap * torch.tanh(plain / softcap) if softcap else plain

    given, without = features.chunk(2) if guidance else (features, None)
    size = max(1, _CHUNK_LOGITS // len(weight))
    for rows in (slice(start, start + size) for start in range(0, max(len(given), 1), size)):
        if without is None:
            yield rows, logits(given[rows])
        else:
            yield rows, torch.lerp(logits(without[rows]), logits(given[rows]), 1 + guidance)


def log_probabilities(network: Network, hidden: Tensor, targets: Tensor, guidance: float = 0.0) -> Tensor:
    """Return the log-probability of each of `targets` [positions], from `hidden` [positions, width].

    The softmax is over every row of the network's LM head: unlike in `TokenChooser`, no token is banned.
    """
    columns = network.vocabulary.rows(targets)

    def score(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        chunks = _chunks(features, weight, bias, network.softcap, guidance)
        return -torch.cat(
            [F.cross_entropy(logits, columns[rows], reduction="none") for rows, logits in chunks]
        )

    return network.through_head(hidden, score)


def score_targets(network: Network, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return `log_probabilities`, and whether each target is the likeliest token at its position."""
    columns = network.vocabulary.rows(targets)

    def score(features: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        chunks = _chunks(features, weight, bias, network.softcap, guidance=0.0)
        log_p, is_greedy = zip(*(score_columns(own, columns[rows]) for rows, own in chunks), strict=True)
        return torch.cat(log_p), torch.cat(is_greedy)

    return network.through_head(hidden, score)


def score_columns(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probability of one column of each row of `logits`, and whether it is the row's best."""
    return -F.cross_entropy(logits, columns, reduction="none"), logits.argmax(1) == columns


def sampling_probabilities(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Return the distribution to sample from. In float32, its running sum would lose the rare tokens."""
    tempered = logits.double() / temperature
    if top_k:
        tempered = transformers.TopKLogitsWarper(top_k)(None, tempered)
    if top_p < 1:
        tempered = transformers.TopPLogitsWarper(top_p)(None, tempered)
    return tempered.softmax(1)


def draw_columns(probabilities: Tensor, draws: Tensor) -> Tensor:
    """Sample a column of each row by inverse CDF, from a uniform number in [0, 1). Returns [rows, 1]."""
    cumulative = probabilities.cumsum(1)
    # A quantile in (0, 1] never lands on a token of probability zero.
    return torch.searchsorted(cumulative, (1 - draws[:, None]).to(cumulative.dtype) * cumulative[:, -1:])


class TokenChooser:
    """Picks tokens, greedily or by sampling, among those that may be written in answer to each of `prompts`.

    That is every token but `banned`. After training on a trimmed vocabulary it is only the trained ones. Once
    an export has restored the full table, the prompt's own tokens are allowed too, so that a new name can be
    copied.
    """

    def __init__(self, network: Network, prompts: Sequence[np.ndarray], banned: Sequence[int]) -> None:
        self._network = network
        rows = max(network.architecture.config.vocab_size, network.model.config.vocab_size)
        banned = [token for token in banned if token < rows]  # a tokenizer may have more tokens
        self._rows: Tensor | None = None
        self._foreign: Tensor | None = None
        ids = kept = network.vocabulary.kept.cpu().numpy()
        if len(kept) and not network.vocabulary.trimmed:
            extra = np.setdiff1d(np.concatenate(prompts), kept)
            self._rows = to_device(ids := np.concatenate([kept, extra]), network.device)
            self._foreign = to_device(
                np.stack([~np.isin(extra, prompt) for prompt in prompts]), network.device
            )
        self._ids = to_device(ids, network.device) if len(kept) else None
        columns = np.flatnonzero(np.isin(ids, banned)) if len(kept) else np.array(banned, dtype=np.int64)
        self._banned = to_device(columns, network.device)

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

        def choose(rows: slice, logits: Tensor) -> tuple[Tensor, ...]:
            highest, column = logits.max(1, keepdim=True)
            logits -= highest
            if draws is not None:
                column = draw_columns((logits / temperature).softmax(1), draws[rows])
            score = logits.gather(1, column).squeeze(1) - logits.exp_().sum(1).log()
            return self.ids_of(column.squeeze(1)), score

        ids, scores = self.map_logits(choose, hidden, prompt)
        return ids, scores

    def ids_of(self, columns: Tensor) -> Tensor:
        """Map columns of the logits that `map_logits` gives to the tokenizer's ids."""
        return columns if self._ids is None else self._ids[columns]

    def map_logits(
        self,
        function: Callable[[slice, Tensor], tuple[Tensor, ...]],
        hidden: Tensor,
        prompt: Tensor,
        guidance: float = 0.0,
    ) -> list[Tensor]:
        """Call `function(positions, logits)` on each chunk, and concatenate each of its results.

        The logits of tokens that may not be written are -inf. `function` may overwrite them all.
        """

        def run(features: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
            if self._rows is not None:
                weight, bias = weight[self._rows], None if bias is None else bias[self._rows]
            results = []
            for rows, logits in _chunks(features, weight, bias, self._network.softcap, guidance):
                logits.index_fill_(1, self._banned, -torch.inf)
                if self._foreign is not None:
                    first_extra = len(weight) - self._foreign.shape[1]
                    logits[:, first_extra:].masked_fill_(self._foreign[prompt[rows]], -torch.inf)
                results.append(function(rows, logits))
                del logits  # or two chunks would be alive during the next matmul
            return [torch.cat(parts) for parts in zip(*results, strict=True)]

        return self._network.through_head(hidden, run)
