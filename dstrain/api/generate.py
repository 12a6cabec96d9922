"""Answer the prompts in a file."""

from pathlib import Path
from typing import Any

from dstrain.config.data import Source, as_source
from dstrain.data.example import Example
from dstrain.inference.predictions import answer_rows
from dstrain.inference.replicas import Inference, Loaded, Replicas, run_on_replicas


def generate(
    model: str | Path | Loaded,
    source: str | Path | Source,
    output: str | Path | None = None,
    *,
    ranks: int | None = None,
    **inference: Any,
) -> list[dict[str, Any]]:
    """Each row of `source` plus its `prediction`, in order. They also go to `output`, as JSON Lines.

    The other keywords are those of `Inference`. Under a launcher, only rank 0 gets the rows.
    """
    arguments = {"source": as_source(source).model_dump(mode="json"), "output": output and str(output)}
    return run_on_replicas(answer_rows, arguments, model, Inference.parse(inference), ranks)


def generate_one(model: str | Path | Loaded, prompt: str, **inference: Any) -> dict[str, Any]:
    """The `prediction` for one prompt, and its `steps` if they are kept."""
    replica = Replicas(model if isinstance(model, Loaded) else str(model), Inference.parse(inference))
    [answer] = replica.answer([Example(prompt)], ["prediction"])
    return answer.model_dump()
