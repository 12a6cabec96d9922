"""The settings of `dstrain.lm_eval`."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from dstrain.config.base import Settings
from dstrain.config.schema import Seed


def _rows_or_share(limit: float) -> float:
    if limit <= 0 or (limit > 1 and limit % 1):
        raise ValueError(f"{limit:g} is neither a number of rows nor a share between 0 and 1.")
    return limit if limit < 1 else int(limit)


class HarnessSettings(Settings):
    """Which of the harness's tasks to run, and how they build their prompts."""

    tasks: tuple[Any, ...]
    """Names of tasks, groups and tags, patterns such as `arc_*`, YAML files, or a task's config as a dict."""
    include_path: Path | None = None
    """A folder with YAML files of further tasks."""
    limit: Annotated[int | float, AfterValidator(_rows_or_share)] | None = None
    """Score only this many of each task's rows or, below 1, this share of them."""
    num_fewshot: NonNegativeInt | None = None
    """The number of few-shot examples. By default each task's own."""
    apply_chat_template: bool = False
    """Put the prompts through the model's chat template."""
    system_instruction: str | None = None
    """The system message or, without a chat template, a text that begins each prompt."""
    fewshot_as_multiturn: bool = True
    """With a chat template: make each few-shot example a pair of turns."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The most tokens that the model reads at once. By default as many as it has positions for."""
    fewshot_seed: Seed = 1234
    """The seed that chooses the few-shot examples."""
    task_seed: Seed | None = None
    """The seed of Python's and NumPy's generators, which some tasks use. By default 0 and 1234."""
    bootstrap_iters: NonNegativeInt = 1000
    """The resamples behind the standard error of a metric that is no mean. 0 gives no standard errors."""
    confirm_run_unsafe_code: bool = False
    """Allow tasks that run the code which the model writes."""
    output: Path | None = None
    """The JSON file in which to save the harness's whole results."""
    log_samples: bool = False
    """Also save each row's prompt, responses and scores in `output`."""

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        if not self.tasks:
            raise ValueError("Name at least one task.")
        try:
            json.dumps(self.tasks)
        except TypeError:
            raise ValueError("A task's dict must be plain JSON. For functions, use a YAML file.") from None
        if self.log_samples and not self.output:
            raise ValueError("--log-samples saves the samples with the results. Give --output FILE too.")
        return self
