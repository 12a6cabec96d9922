"""Generate responses to the prompts in a file or in memory, or to one prompt, or fill in a text's gaps."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dstrain.config.arguments import checked
from dstrain.config.data import DATA_SUFFIXES
from dstrain.data.example import Example
from dstrain.data.formats.record import BadRow
from dstrain.data.memory.files import RowFiles
from dstrain.data.memory.prompts import prompt_row
from dstrain.data.memory.sources import Data, source_of
from dstrain.data.memory.values import plain_row
from dstrain.data.rows.cells import is_empty_row
from dstrain.errors import UserError
from dstrain.evaluation.truncation import warn_of_truncation
from dstrain.inference.model import Model, as_diffusion
from dstrain.inference.predictions import answer_rows
from dstrain.inference.replicas import Inference, Loaded, Replicas, run_on_replicas
from dstrain.methods.base import Method
from dstrain.preflight.inputs import check_ranks_agree


@checked
def generate(
    model: str | Path | Loaded,
    source: Data,
    output: str | Path | None = None,
    *,
    ranks: int | None = None,
    **inference: Any,
) -> list[dict[str, Any]]:
    """Generate a response to every row of a data set.

    Args:
        model: An exported folder, an adapter, a run folder, a library of experts, a Hub name, or a model from
            `dstrain.load`.
        source: Rows with a prompt: a file, a glob, a folder, a Hub name, a `Source`, or
            [rows in memory](from-python.md), among which a row may also be a text or a conversation.
        output: A JSON Lines file to write the returned rows to.
        ranks: The number of local processes, each with a full copy of the model. By default one for each GPU.
            A single rank, or a loaded model, runs in this process. Under a launcher, leave it out.
        **inference: The fields of `Inference`: `checkpoint`, `decoding`, `precision`, `batch_tokens`,
            `keep_steps`, and for a library `route`, `queries` and `expert`.

    Returns:
        The rows in the input's order, each with its own fields and a `prediction`. A library adds the
        `expert` that answered, and `keep_steps` adds `steps`. Under a launcher, ranks other than 0 get an
        empty list.

    Example:
        >>> rows = dstrain.generate("runs/de-en", "test.jsonl", "predictions.jsonl", decoding={"steps": 4})
        >>> rows[0]
        {'prompt': 'Hund und Katze', 'response': 'dog and cat', 'prediction': 'dog and cat'}
    """
    options = Inference.parse(inference)
    with RowFiles() as files:
        rows = source_of(source, "source", files, _row_to_answer)
        if not isinstance(model, Loaded):
            check_ranks_agree(files)
        arguments = {"source": rows.model_dump(mode="json"), "output": output and str(output)}
        return run_on_replicas(answer_rows, arguments, model, options, ranks)


def _row_to_answer(item: Any) -> Mapping[str, Any]:
    row = prompt_row(item)
    if is_empty_row(plain_row(row)):  # the reader would skip it, and shift the later answers
        raise BadRow("the prompt is empty.")
    if isinstance(item, str) and item.endswith(DATA_SUFFIXES) and os.path.isfile(item):  # noqa: PTH113
        raise BadRow(
            f"'{item}' is a file, but the texts in a list are prompts. For several files, use a glob."
        )
    return row


@checked
def generate_one(model: str | Path | Loaded, prompt: str, **inference: Any) -> dict[str, Any]:
    """Generate a response to one prompt in this process, as `dstrain generate --prompt` does.

    Args:
        model: An exported folder, an adapter, a run folder, a library of experts, a Hub name, or a model from
            `dstrain.load`.
        prompt: The text to respond to.
        **inference: The fields of `Inference`: `checkpoint`, `decoding`, `precision`, `batch_tokens`,
            `keep_steps`, and for a library `route`, `queries` and `expert`.

    Returns:
        A dict with the `prediction`, the text after each denoising step as `steps` (empty without
        `keep_steps`), and the `expert` that answered (None unless the model is a library).

    Example:
        >>> from dstrain.api.generate import generate_one
        >>> answer = generate_one("runs/de-en", "Hund und Katze", decoding={"steps": 3}, keep_steps=True)
        >>> answer["prediction"], len(answer["steps"])
        ('dog and cat', 3)
    """
    replica = Replicas(model if isinstance(model, Loaded) else str(model), Inference.parse(inference))
    [answer] = replica.answer([Example(prompt)], ["prediction"])
    warn_of_truncation([answer.truncated], [Example(prompt)])
    return answer.model_dump()


@checked
def infill_one(model: str | Path | Loaded, parts: Sequence[str | int], **inference: Any) -> str:
    """Fill in one text's gaps in this process, as `dstrain generate --prefix` does.

    Args:
        model: A diffusion model: an exported folder, an adapter, a run folder, a Hub name, or a model from
            `dstrain.load`.
        parts: The given texts, and each gap's number of tokens.
        **inference: The fields of `Inference`: `checkpoint`, `decoding`, `precision` and `batch_tokens`.

    Returns:
        The whole text.

    Example:
        >>> from dstrain.api.generate import infill_one
        >>> infill_one("runs/de-en", ["Hund", 1, "Katze"]).endswith("Katze")
        True
    """
    options = Inference.parse(inference)

    def check(method: Method) -> None:
        as_diffusion(method, "Infilling").infill_decoding([parts], options.decoding)

    loaded = Replicas(model if isinstance(model, Loaded) else str(model), options, check=check).loaded
    if not isinstance(loaded, Model):
        raise UserError("Infilling is for diffusion models, and a library of experts holds none.")
    return loaded.infill([parts], batch_tokens=options.batch_tokens, **options.decoding)[0]
