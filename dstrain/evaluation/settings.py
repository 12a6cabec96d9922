"""The options of `evaluate`, and the rows that they select."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field, NonNegativeInt, PositiveInt

from dstrain.config.base import Settings
from dstrain.config.data import Reading, Source
from dstrain.config.instructions import Instructions
from dstrain.data.example import Example
from dstrain.data.instructions import Prompter
from dstrain.data.locate import Purpose
from dstrain.data.reading import read_examples
from dstrain.errors import UserError
from dstrain.evaluation.answers import needs, right_choices
from dstrain.evaluation.shots import with_shots
from dstrain.evaluation.summary import category_of, task_of


class EvaluationSettings(Settings):
    """What a model is asked, and how its answers are scored."""

    data: Source
    metrics: tuple[str, ...] = Field(min_length=1)
    limit: PositiveInt | None = None
    """Only the first so many rows."""
    templates: tuple[str, ...] = ()
    """Every row is asked once in each of these forms."""
    shots: NonNegativeInt = 0
    """Solved rows before each prompt."""
    shots_from: str | Path | None = None
    """Where they come from, by default the other rows of `data`."""
    shot_seed: int = 0
    instructions: Instructions | None = None
    """What goes before each instance, in place of the definition alone."""
    per_task: bool = False
    per_category: bool = False
    all_experts: bool = False
    """For a library: also score every expert on every task."""
    output: Path | None = None
    """Where to save the predictions."""

    def questions(self, template: str | None, purpose: Purpose = "test") -> list[Example]:
        source = Source.parse(self.data.model_dump() | {"template": template}) if template else self.data
        rows = list(read_examples(source, purpose=purpose))
        if self.instructions:
            rows = list(map(Prompter(self.instructions).informed_by(rows), rows))
        if not self.shots:
            return rows[: self.limit]
        pool = rows
        if self.shots_from:
            reading = source.model_dump(include={*Reading.model_fields, "task"})
            pool = list(read_examples(Source(path=str(self.shots_from), **reading), purpose="train"))
        return with_shots(rows[: self.limit], pool, self.shots, self.shot_seed)

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse rows that cannot be scored, before any weights load."""
        if self.shots_from and not self.shots:
            raise UserError("--shots-from needs --shots, the number of rows to put before each prompt.")
        has_choices = "choice_likelihoods" in needs(self.metrics)
        for example in examples:
            if has_choices:
                right_choices(example)
            if self.per_task:
                task_of(example)
            if self.per_category:
                category_of(example)
