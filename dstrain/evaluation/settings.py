"""The options of `evaluate`, and the rows that they select."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt

from dstrain.config.base import Settings
from dstrain.config.data import Reading, Source, as_source
from dstrain.config.instructions import Instructions
from dstrain.data.example import Example
from dstrain.data.instructions import Prompter
from dstrain.data.locate import Purpose
from dstrain.data.reading import read_examples
from dstrain.errors import UserError
from dstrain.evaluation.answers import Metric, Row, required_fields, right_choices
from dstrain.evaluation.shots import with_shots
from dstrain.evaluation.summary import category_of, resample_count, summarise, task_of


class EvaluationSettings(Settings):
    """The settings of an evaluation: which rows a model is asked, in what form, and how it is scored."""

    data: Source
    """The rows to evaluate on."""
    metrics: tuple[str, ...]
    """The names of the metrics, such as `bleu` or `accuracy`."""
    has_functions: bool = False
    """Internal: whether the caller also has metrics of its own, for which it needs the texts back."""
    limit: PositiveInt | None = None
    """Score only this many rows, from the start."""
    templates: tuple[str, ...] = ()
    """Prompt templates, such as `Translate: {de}`. Each row is asked once with each; scores are averaged."""
    shots: NonNegativeInt = 0
    """The number of few-shot examples before each prompt."""
    shots_from: str | Path | Source | None = None
    """The source of the few-shot examples, or rows in memory. By default they are other rows of `data`."""
    shot_seed: int = 0
    """The seed that chooses the few-shot examples."""
    instructions: Instructions | None = None
    """What goes before each instance, in place of the definition alone."""
    per_task: bool = False
    """Also report each task's scores, and their mean."""
    per_category: bool = False
    """Also report the scores for each value of the `category` column, and their mean."""
    all_experts: bool = False
    """For a library: also score every expert on every task."""
    bootstrap: Annotated[int, BeforeValidator(resample_count)] = 0
    """Also report 95% `intervals`, from this many resamples of the rows. True means 1,000."""
    output: Path | None = None
    """The JSON Lines file in which to save the predictions. `checkpoint="all"` writes one for each step."""
    reuse: bool = False
    """Return the kept scores, if there are any for the same weights, rows, options and metrics."""

    @property
    def answer_fields(self) -> list[str]:
        """Internal: the fields of `Answer` that the metrics read."""
        return sorted({*required_fields(self.metrics), *["prediction"] * self.has_functions})

    def summary(self, metrics: Sequence[Metric], rows: Sequence[Row]) -> dict[str, Any]:
        """Score the rows by `metrics`, with the groups and the intervals that the settings ask for."""
        return summarise(metrics, rows, self.per_task, self.per_category, self.bootstrap)

    def examples_by_template(self) -> dict[str | None, list[Example]]:
        """Read the examples to ask in each of the templates, or without any under None."""
        templates: list[str | None] = [*dict.fromkeys(self.templates)] or [None]
        return {template: self.examples_for(template) for template in templates}

    def examples_for(self, template: str | None, purpose: Purpose = "test") -> list[Example]:
        """Read the examples to ask, with `template`, the instructions, the limit and the shots applied."""
        source = Source.parse(self.data.model_dump() | {"template": template}) if template else self.data
        rows = list(read_examples(source, purpose=purpose))
        if self.instructions:
            rows = list(map(Prompter(self.instructions).informed_by(rows), rows))
        if not self.shots:
            return rows[: self.limit]
        pool = rows
        if self.shots_from:
            reading = source.model_dump(include={*Reading.model_fields, "task"})
            given = self.shots_from if isinstance(self.shots_from, Source) else as_source(self.shots_from)
            own = given.model_dump(exclude_defaults=True) | ({"template": template} if template else {})
            pool = list(read_examples(Source.parse(reading | own), purpose="train"))
        return with_shots(rows[: self.limit], pool, self.shots, self.shot_seed)

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse rows that cannot be scored, before any weights load."""
        if self.shots_from and not self.shots:
            raise UserError("--shots-from needs --shots, the number of rows to put before each prompt.")
        fields = self.answer_fields
        for example in examples:
            if example.is_text and "prediction" in fields:
                raise UserError(
                    f"{example.origin} is plain text, with no prompt to answer. Use --metrics loss or elbo."
                )
            if "choice_likelihoods" in fields:
                right_choices(example)
            if self.per_task:
                task_of(example)
            if self.per_category:
                category_of(example)
