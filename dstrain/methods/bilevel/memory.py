"""Estimate what the instruction and the outer step add to a rank's memory, for `dstrain plan`."""

from typing import Any

from dstrain.methods.base import Sizes
from dstrain.methods.bilevel.settings import BilevelSettings

_PAPERS_TASKS = 715
_GRAPH_PER_ACTIVATION = 3
"""The size of the double-backward graph, in multiples of the activations.

It holds the forward pass's tensors, the first backward pass's, and the gradients that wait in the second.
"""


def outer_step_memory(
    settings: BilevelSettings, config: Any, tasks: int | None, sizes: Sizes
) -> dict[str, int]:
    """Return the bytes that `bilevel` adds to a rank's peak memory, by the names that `plan` prints.

    `config` is the model's transformers config. `tasks` is the number of meta-train tasks, or None if the
    data is not loaded, in which case the paper's number is assumed.
    """
    outputs = settings.prefix_length * config.hidden_size
    if settings.parameterization == "dp":
        learned = (tasks or _PAPERS_TASKS) * (settings.candidates if settings.extracts else outputs)
    else:
        converted = settings.latent_width if settings.extracts else outputs
        learned = settings.latent_width * (config.vocab_size + converted)
    if settings.freeze:
        return {"instruction": 4 * learned}
    # The candidates' embeddings, for a prefix that may be half of each example.
    offers = settings.extracts * settings.candidates * sizes.tokens // 2 * config.hidden_size * 4
    graph = _GRAPH_PER_ACTIVATION * (sizes.eager_activations + offers)
    return {
        "instruction": 4 * 4 * learned,  # with its gradient and Adam's moments, whole on every rank
        "second-order vectors": (3 if settings.neumann_steps else 1) * 4 * sizes.trained // sizes.ranks,
        "double-backward graph": graph - sizes.held_activations,  # no inner step runs meanwhile
    }
