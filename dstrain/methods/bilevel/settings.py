"""The keys of the `method` section for `bilevel`."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from dstrain.config.instructions import Instructions
from dstrain.methods.base import MethodSettings
from dstrain.methods.sft.settings import ChatTemplate, Decoding

_PAPERS_RATES = {
    ("embedder", "dp"): 1e-5,
    ("embedder", "ic"): 1e-6,
    ("extractor", "dp"): 5e-5,
    ("extractor", "ic"): 1e-5,
}


class BilevelSettings(MethodSettings):
    """The settings of `bilevel`: the kind of instruction, and how the outer step learns it."""

    instruction: Literal["embedder", "extractor"] = "embedder"
    """`embedder` learns a soft prompt. `extractor` learns to choose an exemplar among the task's rows."""
    parameterization: Literal["dp", "ic"] = "ic"
    """`dp` learns separate parameters for each task. `ic` learns one function of the instance."""
    definition: bool | None = None
    """Whether the task's definition follows the learned instruction. By default, only with an embedder."""
    inner_steps: PositiveInt = 20
    """The number of model updates for each update of the instruction (an outer step)."""
    neumann_steps: NonNegativeInt = 1
    """The number of Hessian-vector products in an outer step."""
    neumann_gamma: PositiveFloat = 1e-5
    """The Neumann series' step size. The series diverges above 2 / the Hessian's largest eigenvalue."""
    instruction_lr: PositiveFloat | None = None
    """Adam's learning rate for the instruction. By default the paper's: from 1e-6 to 5e-5, by variant."""
    outer_batch_size: PositiveInt = 8
    """The number of meta-test examples in an outer step."""
    meta_test: Annotated[list[str], Field(min_length=1)] | Literal["paper", "random"] = "paper"
    """The task categories that give the instruction its loss. The model does not train on them."""
    prefix_length: PositiveInt = 64
    """The number of vectors in an embedder's soft prompt."""
    latent_width: PositiveInt = 512
    """The width of the embedding with which `ic` encodes an instance."""
    candidates: Annotated[int, Field(ge=2)] = 32
    """How many rows of each task the extractor chooses among."""
    offer_blank: bool = False
    """Make one candidate an exemplar without text: a check that the extractor learns to avoid it."""
    attend_padding: bool = True
    """Pad the chosen exemplar to its task's longest candidate, and let the model attend to the padding."""
    freeze: bool = False
    """Keep the instruction at its random starting values, and take no outer steps: a control run."""
    chat_template: ChatTemplate = "auto"
    """As for `sft`."""
    chat_template_kwargs: dict[str, JsonValue] = Field({})
    """Defaults for the template's variables, as for `sft`."""
    decoding: Decoding = Decoding(max_new_tokens=128)

    @model_validator(mode="after")
    def _blank_needs_extractor(self) -> Self:
        if self.offer_blank and not self.extracts:
            raise ValueError("offer_blank needs `instruction: extractor`.")
        return self

    @property
    def extracts(self) -> bool:
        """Whether the instruction is an extractor rather than an embedder."""
        return self.instruction == "extractor"

    @property
    def rate(self) -> float:
        """The instruction's learning rate: `instruction_lr`, or the paper's for this variant."""
        return self.instruction_lr or _PAPERS_RATES[self.instruction, self.parameterization]

    @property
    def inner_instructions(self) -> Instructions:
        """The manual instructions that follow the learned one in a meta-train example."""
        definition = not self.extracts if self.definition is None else self.definition
        return Instructions(definition=definition, random_reference=True)

    @property
    def manual_instructions(self) -> Instructions:
        """The instructions of meta-test and validation examples, which have no learned one."""
        definition = not self.extracts or bool(self.definition)
        return Instructions(definition=definition, positives=int(self.extracts), random_reference=True)
