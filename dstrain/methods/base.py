"""What the loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.config.base import Settings
from dstrain.config.data import DataConfig
from dstrain.data.batches import MicroBatch
from dstrain.data.corpus import Corpus, load_corpora
from dstrain.data.example import Example
from dstrain.data.tokens import Layout, Tokens
from dstrain.distributed.ranks import Ranks
from dstrain.engine.hvp import ShardedHvp
from dstrain.errors import UserError
from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.model_types import Family
from dstrain.models.network import Network


class Term(NamedTuple):
    """How one named part of the loss enters a step: weight * (its sum over the step) / divisor."""

    divisor: float
    weight: float = 1.0


@dataclass(frozen=True)
class Generation:
    text: str
    steps: tuple[str, ...] = ()
    """The text after each decoding step, where that was asked for."""


@dataclass(frozen=True)
class Request:
    """Prompts to answer."""

    examples: Sequence[Example]
    keys: Sequence[int]
    """Each example's place in the user's input. It keys sampling, so that batching changes nothing."""
    decoding: Any
    """The method's `decoding` settings, with the user's options applied."""
    batch_tokens: int = 4096
    keep_steps: bool = False


@dataclass(frozen=True)
class Sizes:
    """What `plan` knows of a job when it asks a method for the memory that it adds."""

    ranks: int
    element_bytes: int
    """Of a weight or an activation: 2 in bf16, 4 in fp32."""
    parameters: int
    """Of the whole network, of which a rank holds its share."""
    trained: int
    largest: int
    """The elements of the largest weight."""
    tokens: int
    """In a rank's fullest micro-batch."""
    activations: int
    """The bytes that this micro-batch keeps for its backward pass, without gradient checkpointing."""
    eager_activations: int
    """The same with unfused attention, which keeps its scores."""
    held_activations: int = 0
    """What the plan already counts for activations: less than `activations` with gradient checkpointing."""


@dataclass(frozen=True)
class MethodContext:
    """What a method needs to run passes of its own, apart from the loop's."""

    hvp: ShardedHvp
    ranks: Ranks
    seed: int
    micro_batches: Callable[[Sequence[Tokens], int], list[MicroBatch]]
    """This rank's share of some examples, at a step."""


class MethodSettings(Settings):
    decoding: Settings = Settings()
    """How the trained model generates by default."""


class Method(ABC):
    """Subclass this, and name the class in a config as `method.name: package.module:Class`."""

    Settings: ClassVar[type[MethodSettings]] = MethodSettings
    families: ClassVar[tuple[Family, ...]]

    def __init__(self, settings: Any, architecture: Architecture, max_length: int) -> None:
        self.settings = settings
        self.architecture = architecture
        self.max_length = max_length

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """Turns examples into tokens with roles."""

    @abstractmethod
    def terms(self, examples: Sequence[Tokens]) -> dict[str, Term]:
        """The parts of the loss for a step with these examples, known before any forward pass."""

    def load_data(self, data: DataConfig) -> tuple[Corpus, Corpus | None]:
        """The examples to train on, and those to validate on."""
        return load_corpora(data, self.layout, self.max_length)

    def terms_at(self, examples: Sequence[Tokens], seed: int, step: int) -> dict[str, Term]:
        """What the loop calls. Override it where a divisor depends on the step's noise."""
        return self.terms(examples)

    def prepare_batches(self, batches: Sequence[MicroBatch], device: torch.device) -> None:  # noqa: B027
        """Called before `loss` sees any of these, so that what the host needs of them takes one wait."""

    @abstractmethod
    def loss(self, network: Any, batch: MicroBatch) -> dict[str, Tensor]:
        """Each term's sum over the batch. Every call must run the same modules in the same order."""

    @abstractmethod
    def generate(self, network: Any, request: Request) -> list[Generation]:
        """A response to each example. On a sharded network, every rank gets the same request."""

    def log_likelihoods(
        self, network: Any, examples: Sequence[Example], batch_tokens: int
    ) -> list[tuple[float, int]]:
        """For each example, the summed log-probability of its response, and the tokens in that sum."""
        raise UserError(
            f"The method {type(self).__name__} cannot score a given response, which `loss` and `accuracy` "
            "need. Leave those metrics out, or give the method a log_likelihoods."
        )

    def heads(self) -> Mapping[str, nn.Module]:
        """Modules to train, save and export along with the model. They become `network.heads`."""
        return {}

    def prepare_network(self, network: Network) -> None:  # noqa: B027
        """Change the network before it has weights, in training, in inference and in `plan`.

        For example, call `network.use_pattern` or `network.grow_vocabulary`. New modules belong in `heads`.
        """

    @property
    def needs_reference(self) -> bool:
        """Whether training needs `network.reference`: a frozen, sharded copy of the starting model."""
        return False

    @property
    def needs_hvp(self) -> bool:
        """Whether `start` is to be called with a twin, for gradients and Hessian-vector products."""
        return False

    @property
    def needs_twin(self) -> bool:
        """The older name of `needs_hvp`. The trainer reads this one, so a plug-in may override either."""
        return self.needs_hvp

    def start(self, context: MethodContext) -> None:  # noqa: B027
        """Called once the engine runs, and before `load_state`."""

    def before_step(self, examples: Sequence[Tokens], step: int) -> dict[str, Any]:
        """Act on every rank, before the step on these examples. Returns metrics to log with it."""
        return {}

    @property
    def period(self) -> int:
        """If `before_step` acts only every so many steps: how many. `plan` and `bench` include one."""
        return 1

    def extra_memory(self, sizes: Sizes) -> dict[str, int]:
        """For `plan`: the bytes that the method adds to a rank's peak, by names such as `reference model`."""
        return {}

    def output_loss(self) -> "Method | None":
        """For `validation.probes`: a method whose loss is the mean over examples of the response's loss."""
        return None

    def cost(self, example: Tokens) -> int:
        """The tokens that an example adds to a micro-batch."""
        return len(example)

    def attended_pairs(self, example: Tokens) -> int:
        """For `plan` and `bench`: how often a query sees a key, in one layer. By default, as if causal."""
        return len(example) * (len(example) + 1) // 2

    def token_weights(self, example: Tokens) -> np.ndarray:
        """For `preview`: each token's weight in the loss, before any noise."""
        return example.answer.astype(float)

    def masked(self, batch: MicroBatch) -> np.ndarray | None:
        """For `preview`: which tokens of the batch the noise hides, if the method has any."""
        return None

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint must hold besides weights and moments. It is the same on every rank."""
        return {}

    def load_state(self, state: Mapping[str, Tensor]) -> None:  # noqa: B027
        """Take back what `state` gave, on a resume."""

    def decoding(self, options: Mapping[str, Any]) -> Any:
        """The decoding settings with some replaced."""
        defaults = self.settings.decoding
        if unknown := sorted(options.keys() - defaults.model_dump().keys()):
            known = ", ".join(defaults.model_dump()) or "none"
            raise UserError(f"This model has no decoding option '{unknown[0]}'. Its options are: {known}.")
        return defaults.parse({**defaults.model_dump(), **options})

    def sample_decoding(self) -> Any:
        """The decoding settings for the samples that are generated during training."""
        return self.settings.decoding
