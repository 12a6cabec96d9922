"""A stock transformers model and a method's own heads: the module that the engine shards."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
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
from dstrain.models.vocabulary import Vocabulary

Result = TypeVar("Result")


class VocabularyHead(nn.Module):
    """Stands in for a model's last linear layer, and runs any operation in its place.

    ZeRO-3 gathers a weight only while its own module runs, so this is where a fused loss can read it.
    """

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.register_parameter("weight", linear.weight)
        self.register_parameter("bias", linear.bias)

    def forward(self, hidden: Tensor, operation: Callable[..., Any] = F.linear) -> Any:
        return operation(hidden, self.weight, self.bias)


class Network(nn.Module, ABC):
    """Takes and gives the tokenizer's ids, whether or not its vocabulary is trimmed."""

    auto_class: ClassVar[Any]
    """The transformers class that builds and loads this family."""
    packed_attention: ClassVar[str] = packed.IMPLEMENTATION
    """The name under which the family's packed attention is registered with transformers."""
    pattern = CAUSAL
    """Which tokens of its example each token attends to. `use_pattern` changes it."""
    packs = True
    """False for a model that takes padded batches, and gives whole logits."""

    def __init__(self, architecture: Architecture, model: Any, heads: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.architecture = architecture
        self.model, self.model_type = model, model_type_of(architecture.config)
        self.heads = nn.ModuleDict(heads)
        self.vocabulary = Vocabulary()
        output = model.get_output_embeddings()
        name = next(name for name, module in model.named_modules() if module is output)
        model.set_submodule(name, VocabularyHead(output))

    @classmethod
    @abstractmethod
    def check(cls, architecture: Architecture) -> None:
        """Refuse a model of this family that this class cannot run."""

    @classmethod
    def attention_for(cls, architecture: Architecture) -> str | None:
        """The attention to build the model with, by its name in transformers. None is the model's own."""
        return cls.packed_attention

    def features(self, hidden: Tensor) -> Tensor:
        """From the backbone's last states to the input of the vocabulary head."""
        return self.model_type.head(self.model, hidden)

    def use_pattern(self, pattern: AttentionPattern) -> None:
        """Attend by `pattern` in every layer from now on. A layer's own sliding window still applies."""
        if not self.packs or self.model_type.family == "seq2seq":
            raise UserError(
                f"{self.architecture.name} takes no AttentionPattern: it is no packed masked or causal LM."
            )
        self.pattern = pattern

    def grow_vocabulary(self, size: int) -> None:
        """Give the embedding and the head at least `size` rows. New rows start as the mean of the old."""
        if size > self.model.config.vocab_size:
            self.model.config.vocab_size = size
            for table in map(self.get_parameter, self.vocabulary_weights()):
                table.data = table.new_empty(size, *table.shape[1:])

    def forward(self, work: Callable[[], Result]) -> Result:
        """The engine gathers weights only during this call, so all use of the layers goes inside `work`."""
        return work()

    @property
    def device(self) -> torch.device:
        return self.vocabulary.kept.device

    @property
    def is_sharded(self) -> bool:
        """Whether other ranks must run the same passes, since each holds a part of the weights."""
        return is_partitioned(next(self.parameters())) and torch.distributed.get_world_size() > 1

    def weights(self) -> dict[str, nn.Parameter]:
        """Each parameter once. A tied one has the name under which transformers would save it."""
        followers = {f"model.{name}" for name in self.model.all_tied_weights_keys}
        aliases = parameter_aliases(self).values()
        names = [min(names, key=lambda name: name in followers) for names in aliases]
        return {name: self.get_parameter(name) for name in names}

    def weightless_copy(self) -> Self:
        return copy.deepcopy(self, memo={id(self.architecture): self.architecture})

    def vocabulary_weights(self) -> list[str]:
        """The names of the weights that have a row for each token."""
        modules = (self.model.get_input_embeddings(), self.model.get_output_embeddings())
        owned = {id(parameter) for module in modules for parameter in module.parameters()}
        return [name for name, parameter in self.weights().items() if id(parameter) in owned]

    def trim_vocabulary(self, kept: np.ndarray) -> None:
        """Shrink a weightless network to the rows of the ids in `kept`."""
        stock = self.architecture.tokenizer.stock
        unknown = stock.eos_token_id if stock.unk_token_id is None else stock.unk_token_id
        self.vocabulary.trim(kept, self.architecture.config.vocab_size, unknown)
        for name in self.vocabulary_weights():
            parameter = self.get_parameter(name)
            parameter.data = parameter.data[: len(kept)]
        table = self.model.get_input_embeddings().weight
        for module in self.model.modules():
            if isinstance(module, nn.Embedding) and module.weight is table and module.padding_idx is not None:
                module.padding_idx = int(self.vocabulary.rows(torch.tensor(module.padding_idx)))

    def use_sparse_embedding_gradient(self) -> None:
        """Add a tied embedding's gradient into the head's, rather than through a table of zeros.

        Only for the CPU: on CUDA the table is cheap, and a sparse gradient makes the host wait.
        """
        embedding = self.model.get_input_embeddings()
        embedding.sparse = embedding.weight is self.model.get_output_embeddings().weight

    def through_head(
        self, hidden: Tensor, operation: Callable[[Tensor, Tensor, Tensor | None], Result]
    ) -> Result:
        """Run `operation(features, weight, bias)` with the vocabulary head's weights gathered."""
        return self.model.get_output_embeddings()(self.features(hidden), operation=operation)

    def cross_entropy(
        self,
        hidden: Tensor,
        targets: Tensor,
        weights: Tensor,
        smoothing: float = 0.0,
        smoothing_weights: Tensor | None = None,
    ) -> Tensor:
        """The weighted sum of cross-entropies at the scored positions, whose states are `hidden`."""
        loss = partial(
            linear_cross_entropy,
            targets=self.vocabulary.rows(targets),
            token_weights=weights,
            smoothing=smoothing,
            smoothing_weights=smoothing_weights,
        )
        return self.through_head(hidden, loss)
