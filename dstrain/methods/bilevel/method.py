"""The `bilevel` method: differentiable instruction optimisation (Isonuma et al., 2023)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dstrain.config.data import DataConfig
from dstrain.data.batches import MicroBatch
from dstrain.data.corpus import Corpus
from dstrain.data.example import Example
from dstrain.data.tokens import Layout, Tokens
from dstrain.errors import UserError
from dstrain.methods.base import Generation, Method, MethodContext, Request, Sizes, Term
from dstrain.methods.bilevel.corpus import MetaTrain, Prefixed
from dstrain.methods.bilevel.embedder import DirectEmbedder, InstanceEmbedder
from dstrain.methods.bilevel.extractor import DirectExtractor, InstanceExtractor
from dstrain.methods.bilevel.instruction import Instruction
from dstrain.methods.bilevel.memory import outer_step_memory
from dstrain.methods.bilevel.outer import OuterStep
from dstrain.methods.bilevel.settings import BilevelSettings
from dstrain.methods.bilevel.split import meta_test_tasks, only_tasks, task_categories
from dstrain.methods.learned import learned_state, learned_tensors
from dstrain.methods.sft.layout import CausalLayout
from dstrain.methods.sft.method import Sft
from dstrain.methods.sft.settings import SftSettings
from dstrain.models.autoregressive import AutoregressiveNetwork
from dstrain.models.hf.architecture import Architecture

FORMAT_VERSION = 1
_LEARNED, _ADAM = "instructions", "adam/"


class _PromptedLayout(CausalLayout):
    """The layout of `sft` without plain text, which has no prompt for an instruction to go before."""

    takes_text = False


class Bilevel(Method):
    """Trains as `sft` does, on examples that begin with an instruction which is itself being learned.

    Before every `inner_steps`-th step, an `OuterStep` updates the instruction. Validation and inference use
    manual instructions, so the trained model does not need the learned one. A step draws no noise but
    dropout. The instruction's starting values and the order of the meta-test examples are keyed on
    `train.seed`, and the split of the tasks and the extractor's candidates on `data.seed`.
    """

    Settings = BilevelSettings
    families = Sft.families
    settings: BilevelSettings
    step_metrics = ("outer_loss", "hypergrad_norm", "choice_confidence", "blank_share")
    """The numbers that `before_step` may log, against which `checkpoint.best_metric` is checked."""

    def __init__(self, settings: BilevelSettings, architecture: Architecture, max_length: int) -> None:
        super().__init__(settings, architecture, max_length)
        keys = ("chat_template", "chat_template_kwargs", "special_tokens", "decoding")
        shared = SftSettings(**{key: getattr(settings, key) for key in keys})
        self._sft = Sft(shared, architecture, max_length)
        if isinstance(self._sft.layout, CausalLayout):
            self._sft.layout = _PromptedLayout(self._sft.layout.chat)
        self.corpus: MetaTrain | None = None
        self._started = False

    @property
    def layout(self) -> Layout:
        return self._sft.layout

    def load_data(self, data: DataConfig) -> tuple[Corpus, Corpus | None]:
        """Split the training tasks, and return the meta-train corpus and the validation corpus."""
        settings = self.settings
        manual, valid = self._sft.load_instructed(data, settings.manual_instructions)
        inner = manual
        if settings.inner_instructions != settings.manual_instructions:
            inner, _ = self._sft.load_instructed(data, settings.inner_instructions)
        categories = task_categories(manual)
        held_out = meta_test_tasks(categories, settings.meta_test, data.seed)
        meta_test = Corpus(only_tasks(manual, held_out, "in meta-train tasks"))
        portions = only_tasks(inner, categories.keys() - held_out, "in meta-test tasks")
        self.corpus = MetaTrain(portions, meta_test, settings, self.architecture.tokenizer, data.seed)
        if self.corpus.padding >= self.architecture.config.vocab_size:  # a padding token without an embedding
            self.corpus.padding = self.stop_ids[0]
        if (positions := self.architecture.max_length) and self.corpus.lengths.max() > positions:
            raise UserError(
                f"With its learned instruction, an example has {self.corpus.lengths.max()} tokens, but "
                f"{self.architecture.name} has positions for {positions}. Lower data.max_length."
            )
        return self.corpus, valid

    @property
    def stop_ids(self) -> list[int]:
        return self._sft.stop_ids

    @property
    def needs_hvp(self) -> bool:
        return True

    def start(self, context: MethodContext) -> None:
        assert self.corpus is not None
        width = context.hvp.network.model.get_input_embeddings().embedding_dim
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(context.seed)
            self.instruction = self.draw_instruction(width).to(context.ranks.device)
        self.outer_step = OuterStep(
            self.instruction, self.corpus.meta_test, self._sft, self.settings, context
        )
        self._started = True

    @property
    def period(self) -> int:
        return 1 if self.settings.freeze else self.settings.inner_steps

    def before_step(self, examples: Sequence[Any], step: int) -> dict[str, Any]:
        """Take an outer step if one is due, and return its metrics."""
        if self.settings.freeze or step % self.settings.inner_steps:
            return {}
        return self.outer_step(examples, step) | self.instruction.choices(examples)

    def terms(self, examples: Sequence[Tokens]) -> dict[str, Term]:
        return self._sft.terms(examples)

    def loss(self, network: AutoregressiveNetwork, batch: MicroBatch) -> dict[str, Tensor]:
        prefixed = [example for example in batch.examples if isinstance(example, Prefixed)]
        if not (prefixed and self._started):  # validation has manual instructions, and a plan has padding
            return self._sft.loss(network, batch)
        with torch.no_grad():
            outputs = self.instruction(prefixed)
        examples, perturb = self.instruction.fill(network, prefixed, outputs)
        return {"tokens": network.loss(*self._sft.scored(examples, network.device), perturb)}

    def generate(self, network: AutoregressiveNetwork, request: Request) -> list[Generation]:
        return self._sft.generate(network, request)

    def log_likelihoods(
        self, network: AutoregressiveNetwork, examples: Sequence[Example], batch_tokens: int
    ) -> list[tuple[float, int]]:
        return self._sft.log_likelihoods(network, examples, batch_tokens)

    def cost(self, example: Tokens) -> int:
        return self._sft.cost(example)

    def attended_pairs(self, example: Tokens) -> int:
        return self._sft.attended_pairs(example)

    def token_weights(self, example: Tokens) -> np.ndarray:
        return self._sft.token_weights(example)

    def extra_memory(self, sizes: Sizes) -> dict[str, int]:
        tasks = len(self.corpus.tasks) if self.corpus else None
        return outer_step_memory(self.settings, self.architecture.config, tasks, sizes)

    def state(self) -> dict[str, Tensor]:
        """Return the instruction's parameters, which the export also holds, and its optimiser's state."""
        assert self.corpus is not None
        about = {"format_version": FORMAT_VERSION, "tasks": self.corpus.tasks}
        about |= self.settings.model_dump(include={"instruction", "parameterization"})
        learned = learned_state(
            _LEARNED, self.instruction.state_dict(), about | self.instruction.description()
        )
        return learned | {_ADAM + name: tensor for name, tensor in self.outer_step.state().items()}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        try:
            self.instruction.load_state_dict(learned_tensors(_LEARNED, state))
        except RuntimeError:
            raise UserError(
                "The run's learned instruction does not fit these settings and tasks. "
                "Export the run, and start a new one from the export."
            ) from None
        self.outer_step.load_state({n.removeprefix(_ADAM): state[n] for n in state if n.startswith(_ADAM)})

    def draw_instruction(self, width: int) -> Instruction:
        """Create a randomly initialised instruction module, for a model with embeddings of `width`."""
        settings, corpus = self.settings, self.corpus
        assert corpus is not None
        reading = self.architecture.config.vocab_size, settings.latent_width
        match settings.instruction, settings.parameterization:
            case "embedder", "dp":
                return DirectEmbedder(len(corpus.tasks), settings.prefix_length, width)
            case "embedder", "ic":
                return InstanceEmbedder(*reading, settings.prefix_length, width)
            case "extractor", "dp":
                return DirectExtractor(corpus, settings.attend_padding)
        return InstanceExtractor(corpus, settings.attend_padding, *reading)
