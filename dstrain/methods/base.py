"""The `Method` base class, for a training objective and its decoding, and the types of its hooks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.config.base import Names, Settings
from dstrain.config.data import DataConfig
from dstrain.data.batches import MicroBatch
from dstrain.data.corpus import Corpus, load_corpora
from dstrain.data.example import Example
from dstrain.data.parts import dropped_files
from dstrain.data.tally import CORRECTED
from dstrain.data.tokens import Layout, Tokens
from dstrain.distributed.ranks import Ranks
from dstrain.engine.hvp import ShardedHvp
from dstrain.errors import UserError, did_you_mean
from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.model_types import Family
from dstrain.models.network import Network


class Term(NamedTuple):
    """One named term of the loss. It adds `weight * (its sum over the step) / divisor` to the step's loss."""

    divisor: float
    """The normaliser over all ranks and micro-batches of the step, such as the number of scored tokens."""
    weight: float = 1.0
    """The term's coefficient in the total loss. The logged `<name>_loss` does not include it."""


class Elbo(NamedTuple):
    """An estimate of one response's evidence lower bound, from `Method.elbos`."""

    total: float
    """The bound on the response's summed log-probability."""
    tokens: int
    """The number of tokens in that sum."""
    variance: float | None
    """The variance of `total` that comes from its random draws, or None if there was only one."""


@dataclass(frozen=True)
class Generation:
    """The response that `Method.generate` gives to one prompt."""

    text: str
    """The decoded response."""
    steps: tuple[str, ...] = ()
    """The text after each decoding step, if `Request.keep_steps` is set."""
    reasoning: str = ""
    """The thought with which `text` begins, if the chat template has a place of its own for that."""


@dataclass(frozen=True)
class Request:
    """A batch of prompts for `Method.generate`, with the decoding settings."""

    examples: Sequence[Example]
    """The rows to respond to. They may have no `response`."""
    keys: Sequence[int]
    """Each example's index in the user's input. Key sampling on it, so that batching changes no result."""
    decoding: Any
    """The method's decoding settings, with the user's options applied."""
    batch_tokens: int = 4096
    """The most tokens to put in one forward pass."""
    keep_steps: bool = False
    """Whether to fill `Generation.steps`."""
    on_step: Callable[[int, str], None] | None = None
    """A method may call this as it decodes, with an example's index in `examples` and its text so far."""
    draws: int = 128
    """The number of noised copies of a response from which to estimate its ELBO."""


@dataclass(frozen=True)
class Sizes:
    """The sizes of a planned job, from which `Method.extra_memory` makes its estimate."""

    ranks: int
    """The number of ranks."""
    element_bytes: int
    """The bytes in one element of a weight or an activation: 2 in bf16, 4 in fp32."""
    parameters: int
    """The number of parameters in the whole network, of which each rank holds a shard."""
    trained: int
    """The number of trainable parameters."""
    largest: int
    """The number of elements in the largest weight."""
    tokens: int
    """The number of tokens in a rank's fullest micro-batch."""
    activations: int
    """The bytes that the fullest micro-batch saves for its backward pass, without gradient checkpointing."""
    eager_activations: int
    """As `activations`, but with unfused attention, which also saves its scores."""
    held_activations: int = 0
    """The bytes that the plan already counts for activations. Gradient checkpointing makes them fewer."""


@dataclass(frozen=True)
class MethodContext:
    """What `Method.start` receives, so that a method can run passes of its own outside the training step."""

    hvp: ShardedHvp
    """Computes gradients and Hessian-vector products on the sharded weights."""
    ranks: Ranks
    """This rank's number and device, and collectives over all ranks."""
    seed: int
    """The run's `train.seed`."""
    micro_batches: Callable[[Sequence[Tokens], int], list[MicroBatch]]
    """`micro_batches(examples, step)` balances the examples over the ranks, and returns this rank's part."""


class MethodSettings(Settings):
    """The base class of a method's settings, which are the keys of a config's `method` section."""

    decoding: Settings = Settings()
    """The trained model's default decoding settings."""
    special_tokens: Names = ()
    """The special tokens to read as tokens in users' text, or `all`. The others stay plain text there."""


class Method(ABC):
    """A training objective with its tokenisation and decoding: the plug-in that the training loop calls.

    Subclass `Method` or a built-in method, and name the class in a config as
    `method.name: package.module:Class`. A direct subclass must define `families`, `layout`, `terms`, `loss`
    and `generate`. Each rank has its own instance, and the trainer calls its hooks in this order:

    1. Before any weights load: `load_data` (which uses `layout`), `heads` and `prepare_network`.
    2. Once the weights are sharded: `start` if `needs_hvp` is true, and `load_state` on a resume.
    3. In each step: `before_step`, `terms_at` (which calls `terms`), `cost` for each example,
       `prepare_batches`, and `loss` for each micro-batch, followed by its backward pass. The optimiser steps
       last.
    4. At a validation: the hooks from `terms_at` to `loss` with step 0, without gradients or dropout, and
       then `sample_decoding` and `generate`. Metrics on the validation rows call the hooks of inference, each
       rank with its own rows, on a network that acts as an unsharded one.
    5. At a checkpoint: `state`.

    Inference calls `heads` and `prepare_network` when it loads a model, and then `decoding`, and `generate`,
    `score` or `elbos`.

    Example:
        >>> from dstrain.methods.base import Term
        >>> from dstrain.methods.sft.method import Sft
        >>> class PerExample(Sft):
        ...     '''Divides the summed loss by the step's examples, rather than by its tokens.'''
        ...
        ...     def terms(self, examples):
        ...         return {"tokens": Term(divisor=len(examples))}
        ...
        ...     def loss(self, network, batch):
        ...         predictions, weights = self.scored(batch.examples, network.device)
        ...         return {"tokens": network.loss(predictions, weights)}
    """

    Settings: ClassVar[type[MethodSettings]] = MethodSettings
    """The class that validates the config's `method` section."""
    families: ClassVar[tuple[Family, ...]]
    """The model families that the method accepts, out of `masked`, `causal` and `seq2seq`."""

    def __init__(self, settings: Any, architecture: Architecture, max_length: int) -> None:
        self.settings = settings
        """The validated `method` section, as an instance of the class in `Settings`."""
        self.architecture = architecture
        """The model's config and tokenizer."""
        self.max_length = max_length
        """The most tokens in an example: `data.max_length`, or its default for the model."""
        if wanted := getattr(settings, "special_tokens", ()):
            architecture.tokenizer.parse(_special_ids(wanted, architecture))

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """The `Layout` that tokenises examples and gives each token a `Role`. A subclass must define it."""

    @abstractmethod
    def terms(self, examples: Sequence[Tokens]) -> dict[str, Term]:
        """Declare the terms of a step's loss, with their divisors, before any forward pass.

        Args:
            examples: All the examples of the step, over all ranks.

        Returns:
            A `Term` for each name that `loss` returns. With several terms, each is logged as `<name>_loss`.
        """

    def load_data(self, data: DataConfig) -> tuple[Corpus, Corpus | None]:
        """Tokenise the run's data. By default, `load_corpora` does so with `layout` and `max_length`.

        Args:
            data: The config's `data` section.

        Returns:
            The training corpus, and the validation corpus or None.
        """
        return load_corpora(data, self.layout, self.max_length)

    def terms_at(self, examples: Sequence[Tokens], seed: int, step: int) -> dict[str, Term]:
        """Declare the terms of one particular step. Override this if a divisor depends on the step's noise.

        The loop calls this hook, which by default calls `terms`.

        Args:
            examples: All the examples of the step, over all ranks.
            seed: The run's `train.seed`.
            step: The step's number, from 1. It is 0 in validation.

        Returns:
            A `Term` for each name that `loss` returns.
        """
        return self.terms(examples)

    def prepare_batches(self, batches: Sequence[MicroBatch], device: torch.device) -> None:  # noqa: B027
        """Precompute what `loss` needs for this rank's micro-batches of a step, and keep it on the method.

        Values that the host must read from the device, such as which positions are masked, then cost one
        synchronisation for each step rather than one for each micro-batch.

        Args:
            batches: The micro-batches that `loss` is about to receive.
            device: This rank's device.
        """

    @abstractmethod
    def loss(self, network: Any, batch: MicroBatch) -> dict[str, Tensor]:
        """Run the forward pass on one micro-batch, and sum each term of the loss.

        Every call must run the same modules in the same order, on every rank, because ZeRO-3 all-gathers a
        module's weights when the module runs.

        Args:
            network: The sharded `Network` of the model's family.
            batch: The micro-batch. The trainer gives the loss of a `filler` batch zero weight.

        Returns:
            For each name in `terms`, a scalar tensor: the term's sum over the micro-batch. The trainer
            applies the divisor and the weight.
        """

    @abstractmethod
    def generate(self, network: Any, request: Request) -> list[Generation]:
        """Generate a response to each example of a request.

        Args:
            network: The `Network`. It is sharded during training, where every rank gets the same request and
                must run the same forward passes.
            request: The prompts and the decoding settings.

        Returns:
            A `Generation` for each example, in order.
        """

    def log_likelihoods(
        self, network: Any, examples: Sequence[Example], batch_tokens: int
    ) -> list[tuple[float, int]]:
        """Score given responses, for the metrics `loss`, `accuracy` and `accuracy_norm`.

        By default this raises `UserError`.

        Args:
            network: The unsharded `Network`.
            examples: Rows with a prompt and a response.
            batch_tokens: The most tokens to put in one forward pass.

        Returns:
            For each example, the summed log-probability of its response, and the number of tokens in that
            sum.
        """
        raise UserError(
            f"The method {type(self).__name__} cannot score a given response, which `loss` and `accuracy` "
            "need. Leave those metrics out, or give the method a log_likelihoods."
        )

    def score(self, network: Any, request: Request) -> list[tuple[float, int]]:
        """Score a request's responses. Override this if scores are random. By default, `log_likelihoods`.

        Args:
            network: The unsharded `Network`.
            request: Rows with a prompt and a response. The choices of one row have the same key.

        Returns:
            What `log_likelihoods` returns.
        """
        return self.log_likelihoods(network, request.examples, request.batch_tokens)

    def elbos(self, network: Any, request: Request) -> list[Elbo]:
        """Estimate the evidence lower bound of each response, for the metric `elbo`. Only `diffusion` does.

        Args:
            network: The unsharded `Network`.
            request: Rows with a prompt and a response, and the number of draws.

        Returns:
            An `Elbo` for each example, in order.
        """
        raise NotImplementedError

    def heads(self) -> Mapping[str, nn.Module]:
        """Create extra modules to train, checkpoint and export with the model. There are none by default.

        The hook runs on the meta device, and the trainer initialises or loads the modules' weights later.

        Returns:
            New modules by name. They become `network.heads`.
        """
        return {}

    def prepare_network(self, network: Network) -> None:  # noqa: B027
        """Change the network before its weights load, in training, in inference and in `dstrain.plan`.

        For example, call `Network.use_pattern` or `Network.grow_vocabulary`. New modules belong in `heads`.

        Args:
            network: The `Network`, with its parameters on the meta device.
        """

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that training teaches the model to end a response with, the usual one first.

        An export stops generating at these. There are none by default, as for a model with a length head.
        """
        return []

    def corrections(self, corpus: Corpus) -> list[str]:
        """Say why release 0.1 would have tokenised `corpus` otherwise, for a run that it began.

        Args:
            corpus: The training corpus.

        Returns:
            A sentence for each fault that may apply.
        """
        counted = [fault for reason, fault in CORRECTED.items() if corpus.counts[reason]]
        counted += dropped_files(name for portion in corpus.portions for name in portion.entry.manifest.parts)
        return list(dict.fromkeys([*getattr(self.layout, "corrections", ()), *counted]))

    @property
    def needs_reference(self) -> bool:
        """Whether training needs `network.reference`: a frozen, sharded copy of the starting model."""
        return False

    @property
    def needs_hvp(self) -> bool:
        """Whether the trainer is to build a `ShardedHvp`, and pass it to `start`. False by default."""
        return False

    @property
    def needs_twin(self) -> bool:
        """The older name of `needs_hvp`. The trainer reads this one, so a plug-in may override either."""
        return self.needs_hvp

    def start(self, context: MethodContext) -> None:  # noqa: B027
        """Receive the `MethodContext`, only if `needs_hvp`: after sharding, and before `load_state`.

        Args:
            context: The `ShardedHvp`, the ranks, the seed and a function that makes micro-batches.
        """

    def before_step(self, examples: Sequence[Tokens], step: int) -> dict[str, Any]:
        """Do the method's own work before a training step, such as an outer update. Every rank calls this.

        Args:
            examples: All the examples of the coming step, over all ranks.
            step: The step's number, from 1.

        Returns:
            Metrics to log with the step, by name. If the class lists the names in `step_metrics`, a misspelt
            `checkpoint.best_metric` is refused before training.
        """
        return {}

    @property
    def period(self) -> int:
        """`before_step` does its work once in this many steps. `bench` and `plan` include such a step."""
        return 1

    def extra_memory(self, sizes: Sizes) -> dict[str, int]:
        """Estimate the memory that the method adds to a rank's peak, for `dstrain.plan`.

        Args:
            sizes: The sizes of the planned job.

        Returns:
            Bytes under the labels that the plan is to show, such as `reference model`.
        """
        return {}

    def output_loss(self) -> "Method | None":
        """Return another `Method`, whose loss `validation.probes` measures.

        Returns:
            A method whose loss is the mean over examples of each response's loss. The default is None, which
            makes the trainer refuse `validation.probes`.
        """
        return None

    def cost(self, example: Tokens) -> int:
        """Return the tokens that `example` adds to a micro-batch, by default its length.

        The trainer counts this against `train.micro_batch_tokens`, and balances the ranks by it.
        """
        return len(example)

    def attended_pairs(self, example: Tokens) -> int:
        """Return the query-key pairs of `example` in one layer, for FLOP estimates. By default, causal."""
        return len(example) * (len(example) + 1) // 2

    def token_weights(self, example: Tokens) -> np.ndarray:
        """Give each token's weight in the loss, before any noise. Override this to reweight a built-in loss.

        `sft` divides its loss by the sum of these weights. `diffusion` and `cmlm` multiply a masked token's
        loss by its weight, and count tokens as before. `dstrain preview` shows the weights.

        Args:
            example: One tokenised example.

        Returns:
            One weight for each token. By default `Tokens.weight` where `Tokens.answer` is true, and 0
            elsewhere.
        """
        return example.answer * example.weight

    def masked(self, batch: MicroBatch) -> np.ndarray | None:
        """For `dstrain preview`: return which tokens of `batch` the noise masks, or None without noise."""
        return None

    def state(self) -> dict[str, Tensor]:
        """Return the method's own tensors to checkpoint, by name. They must be the same on every rank."""
        return {}

    def load_state(self, state: Mapping[str, Tensor]) -> None:  # noqa: B027
        """On a resume, restore the method from `state`, the tensors that it gave to the checkpoint."""

    def decoding(self, options: Mapping[str, Any]) -> Any:
        """Apply a user's options to the default decoding settings. An unknown option raises `UserError`.

        Args:
            options: Values for some fields of `settings.decoding`.

        Returns:
            The validated settings, for `Request.decoding`.
        """
        return with_options(self.settings.decoding, options)

    def sample_decoding(self) -> Any:
        """Return the decoding settings for the validation samples. By default `settings.decoding`."""
        return self.settings.decoding


def with_options(defaults: Settings, options: Mapping[str, Any]) -> Any:
    """Return decoding settings with a user's options applied. An unknown option raises `UserError`."""
    if unknown := sorted(options.keys() - defaults.model_dump().keys()):
        known = ", ".join(defaults.model_dump()) or "none"
        raise UserError(f"This model has no decoding option '{unknown[0]}'. Its options are: {known}.")
    return defaults.parse({**defaults.model_dump(), **options})


def _special_ids(wanted: Sequence[str], architecture: Architecture) -> set[int]:
    """Return the ids of the tokens in the setting `special_tokens`. A mask in the data would be noise."""
    stock, ids = architecture.tokenizer.stock, architecture.tokenizer.special_ids
    masks = {stock.mask_token_id, architecture.diffusion and architecture.diffusion.mask_token_id}
    allowed = ids if architecture.family == "seq2seq" else ids - masks
    known = {stock.convert_ids_to_tokens(token): token for token in allowed}
    if unknown := [name for name in wanted if name not in (*known, "all")]:
        raise UserError(
            f"method.special_tokens has '{unknown[0]}', which is not a special token that text may hold. "
            f"{did_you_mean(unknown[0], [*list(known)[:30], 'all'])}"
        )
    return set(allowed) if "all" in wanted else {known[name] for name in wanted}
