"""Tell from a metric's name whether its lower or its higher values are the better ones."""

import re

_LOWER_IS_BETTER = re.compile(
    r"loss(es)?|n?elbo|nll|ppl|perplexity|bp[bc]|kl|divergence|distance|penalty|cost|regret"
    r"|err(ors?)?|stderr|r?mse|mae|[wct]er|(?<!accuracy_)(?<!acc_)norm"
)


def lower_is_better(name: str) -> bool:
    """Whether a word of `name` makes it a loss, an error or the like. Other metrics count as scores.

    Example:
        >>> [lower_is_better(name) for name in ("valid_loss", "elbo", "valid_bleu", "accuracy_norm")]
        [True, True, False, False]
    """
    name = name.lower()
    return any(_LOWER_IS_BETTER.fullmatch(name, *word.span()) for word in re.finditer("[a-z]+", name))
