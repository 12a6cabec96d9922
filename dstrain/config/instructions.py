"""Settings for prompts in the style of Super-NaturalInstructions."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from dstrain.config.base import Settings


class Instructions(Settings):
    """The parts of a prompt that go before a task's instance: its definition and solved examples."""

    definition: bool = True
    """Begin with the task's definition, where the data has one."""
    positives: NonNegativeInt = 0
    """How many of the task's positive examples follow. If it lists none, its other rows are used."""
    negatives: NonNegativeInt = 0
    """How many of the task's negative examples follow."""
    explanations: bool = False
    """Include the explanation of each positive and negative example."""
    exemplar: Literal["none", "task", "instance"] = "none"
    """Add another row of the task as a positive example: one for the whole task, or one for each instance."""
    random_reference: bool = False
    """Train a row with several right answers on a random one, not on the first."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The seed that chooses the random examples and answers."""
