"""The module that the engine shards: a transformers model, with a method's extra heads."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.engine.internals import is_partitioned
from dstrain.errors import UserError
from dstrain.kernels.cross_entropy import linear_cross_entropy
from dstrain.models.attention import packed
from dstrain.models.attention.patterns import CAUSAL, AttentionPattern
from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.model_types import model_type_of
from dstrain.models.meta_device import parameter_aliases
from dstrain.models.precision import prepare_for_any_dtype
from dstrain.models.routing import Routing, avoid_unaligned_kernel
from dstrain.models.vocabulary import Vocabulary

Result = TypeVar("Result")


class VocabularyHead(nn.Module):
    """Replaces a model's output projection, and runs any operation on its weight and bias.

    ZeRO-3 all-gathers a weight only while its own module runs, so a fused loss must read the weight here.
    """

    weight: Tensor

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.register_parameter("weight", linear.weight)
        self.register_parameter("bias", linear.bias)

    def forward(self, hidden: Tensor, operation: Callable[..., Any] = F.linear) -> Any:
        weight = self.weight
        return operation(hidden.to(weight.dtype), weight, self.bias)  # a last norm may give fp32


class Network(nn.Module, ABC):
    """A transformers model (`network.model`) with a method's extra heads, as `Method.loss` receives it.

    Its methods take and return the tokenizer's ids, whether or not the vocabulary is trimmed. Each family has
    a subclass that runs the backbone on packed examples: `MaskedNetwork.encode` in `dstrain.models.masked`,
    and `AutoregressiveNetwork.loss` in `dstrain.models.autoregressive` for causal and seq2seq models.
    """

    auto_class: ClassVar[Any]
    """The transformers class that builds and loads this family."""
    packed_attention: ClassVar[str] = packed.IMPLEMENTATION
    """The name under which the family's packed attention is registered with transformers."""
    pattern = CAUSAL
    """Which tokens of its own example each token attends to. `use_pattern` changes the pattern."""
    packs = True
    """Whether examples are packed. False for a model that takes padded batches and gives full logits."""
    batches = True
    """Whether examples can share a pass. False for a model whose results change when an example is padded."""
    _is_independent = False

    def __init__(self, architecture: Architecture, model: Any, heads: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.architecture = architecture
        self.model, self.model_type = model, model_type_of(architecture.config)
        self.heads = nn.ModuleDict(heads)
        """The modules from `Method.heads`, by name."""
        self.vocabulary = Vocabulary()
        prepare_for_any_dtype(model)
        avoid_unaligned_kernel(model)
        self.routing = Routing(model, self.model_type)
        if getattr(model.config, "output_router_logits", False):
            model.config.output_router_logits = False  # `routing` asks for them when it needs them
        if self.model_type.head_path:
            model.get_output_embeddings = partial(model.get_submodule, self.model_type.head_path)
        output = model.get_output_embeddings()
        if self.packs or type(output) is nn.Linear:  # on the plain path, a head may do more than multiply
            name = next(name for name, module in model.named_modules() if module is output)
            model.set_submodule(name, VocabularyHead(output))

    @classmethod
    @abstractmethod
    def check(cls, architecture: Architecture) -> None:
        """Raise `UserError` for a model of this family that this class cannot run."""

    @classmethod
    def attention_for(cls, architecture: Architecture) -> str | None:
        """Return the `attn_implementation` to build the model with, or None for the model's default."""
        return cls.packed_attention

    def features(self, hidden: Tensor) -> Tensor:
        """Apply what comes between the backbone's last hidden states and the output projection.

        Args:
            hidden: The last hidden states, as [positions, width].

        Returns:
            The input of the output projection, with a row for each position.
        """
        return self.model_type.head(self.model, hidden)

    def use_pattern(self, pattern: AttentionPattern) -> None:
        """Use an attention pattern in every layer from now on. A layer's own sliding window still applies.

        Call this from `Method.prepare_network`. A seq2seq or unpacked model raises `UserError`.

        Args:
            pattern: Which tokens of its own example each token attends to.

        Example:
            >>> from dstrain.methods.diffusion.method import Diffusion
            >>> from dstrain.models.attention.patterns import AttentionPattern
            >>> class Windowed(Diffusion):
            ...     def prepare_network(self, network):
            ...         network.use_pattern(AttentionPattern(window=4))
        """
        if not self.packs or self.model_type.family == "seq2seq":
            raise UserError(
                f"{self.architecture.name} takes no AttentionPattern: it is no packed masked or causal LM."
            )
        self.pattern = pattern

    def grow_vocabulary(self, size: int) -> None:
        """Add rows to the embedding and the output projection. New rows start as the mean of the old ones.

        Call this from `Method.prepare_network`. The run must then train every weight, so it cannot use an
        adapter or `model.trim_vocab`.

        Args:
            size: The least number of rows. A vocabulary that is already as large stays as it is.

        Example:
            >>> from dstrain.methods.sft.method import Sft
            >>> class WithSpareTokens(Sft):
            ...     def prepare_network(self, network):
            ...         network.grow_vocabulary(len(self.architecture.tokenizer.stock) + 8)
        """
        if size > self.model.config.vocab_size:
            self.model.config.vocab_size = size
            for table in map(self.get_parameter, self.vocabulary_weights()):
                table.data = table.new_empty(size, *table.shape[1:])

    def forward(self, work: Callable[[], Result]) -> Result:
        """Call `work`. The engine all-gathers weights only inside this call, so all layers must run in it."""
        return work()

    @property
    def device(self) -> torch.device:
        """The device that the network computes on."""
        return self.vocabulary.kept.device

    @property
    def softcap(self) -> float | None:
        """The soft cap on the model's final logits, if it has one, as Gemma 2 does."""
        return getattr(self.architecture.config, "final_logit_softcapping", None)

    @property
    def is_sharded(self) -> bool:
        """Whether the weights are sharded over several ranks, which must then all run the same passes."""
        is_split = is_partitioned(next(self.parameters())) and torch.distributed.get_world_size() > 1
        return is_split and not self._is_independent

    @contextmanager
    def as_unsharded(self) -> Iterator[None]:
        """Internal: make `is_sharded` false in a block where the engine lets ranks run different passes."""
        self._is_independent = True
        try:
            yield
        finally:
            self._is_independent = False

    def weights(self) -> dict[str, nn.Parameter]:
        """Return each parameter once, by name. A tied one has the name that transformers would save it by."""
        followers = {f"model.{name}" for name in self.model.all_tied_weights_keys}
        aliases = parameter_aliases(self).values()
        names = [min(names, key=lambda name: name in followers) for names in aliases]
        return {name: self.get_parameter(name) for name in names}

    def weightless_copy(self) -> Self:
        """Deep-copy a network whose parameters are on the meta device. The `Architecture` is shared."""
        return copy.deepcopy(self, memo={id(self.architecture): self.architecture})

    def vocabulary_weights(self) -> list[str]:
        """Return the names of the weights that have a row for each token."""
        modules = (self.model.get_input_embeddings(), self.model.get_output_embeddings())
        owned = {id(parameter) for module in modules for parameter in module.parameters()}
        return [name for name, parameter in self.weights().items() if id(parameter) in owned]

    def trim_vocabulary(self, kept: np.ndarray) -> None:
        """Shrink the vocabulary's weights to the rows of the ids in `kept`, while on the meta device."""
        stock = self.architecture.tokenizer.stock
        unknown = stock.eos_token_id if stock.unk_token_id is None else stock.unk_token_id
        self.vocabulary.trim(kept, self.model.config.vocab_size, unknown)
        for name in self.vocabulary_weights():
            parameter = self.get_parameter(name)
            parameter.data = parameter.data[: len(kept)]
        table = self.model.get_input_embeddings().weight
        for module in self.model.modules():
            if isinstance(module, nn.Embedding) and module.weight is table and module.padding_idx is not None:
                module.padding_idx = int(self.vocabulary.rows(torch.tensor(module.padding_idx)))

    def use_sparse_embedding_gradient(self) -> None:
        """Make a tied embedding's gradient sparse, so that adding it to the head's needs no table of zeros.

        Use this only on the CPU: on CUDA the dense table is cheap, and a sparse gradient forces a host
        synchronisation.
        """
        embedding = self.model.get_input_embeddings()
        is_tied = embedding.weight is self.model.get_output_embeddings().weight
        embedding.sparse = is_tied and embedding.weight.requires_grad

    def through_head(
        self, hidden: Tensor, operation: Callable[[Tensor, Tensor, Tensor | None], Result]
    ) -> Result:
        """Run a function of the output projection's weights, which ZeRO-3 all-gathers for the call.

        Args:
            hidden: The last hidden states, as [positions, width].
            operation: Called as `operation(features, weight, bias)`. `bias` may be None. With
                `model.trim_vocab`, `weight` has only the kept rows.

        Returns:
            The result of `operation`.

        Example:
            >>> import torch
            >>> network = dstrain.load("FacebookAI/xlm-roberta-base", device="cpu").network
            >>> hidden = torch.zeros(3, network.model.config.hidden_size)
            >>> logits = network.through_head(hidden, torch.nn.functional.linear)
            >>> logits.shape == (3, network.model.config.vocab_size)
            True
        """
        return self.model.get_output_embeddings()(self.features(hidden), operation=operation)

    def cross_entropy(
        self,
        hidden: Tensor,
        targets: Tensor,
        weights: Tensor,
        smoothing: float = 0.0,
        smoothing_weights: Tensor | None = None,
    ) -> Tensor:
        """Compute a weighted sum of cross-entropies from hidden states, with the logits a chunk at a time.

        Args:
            hidden: The last hidden states at the scored positions, as [positions, width].
            targets: The target token id at each position.
            weights: The loss weight of each position.
            smoothing: The label smoothing, from 0 to 1.
            smoothing_weights: Each position's weight in the smoothing term. By default `weights`.

        Returns:
            The sum, as an fp32 scalar.

        Example:
            >>> import torch
            >>> from dstrain.models.masked import pack
            >>> network = dstrain.load("FacebookAI/xlm-roberta-base", device="cpu").network
            >>> ids, packing = pack([[0, 11, 12, 2], [0, 13, 2]], network.device)
            >>> network.cross_entropy(network.encode(ids, packing), ids, torch.ones(7)).shape
            torch.Size([])
        """
        loss = partial(
            linear_cross_entropy,
            targets=self.vocabulary.rows(targets),
            token_weights=weights,
            smoothing=smoothing,
            smoothing_weights=smoothing_weights,
            softcap=self.softcap,
        )
        return self.through_head(hidden, loss)
