"""What causal and seq2seq networks share: teacher-forced losses and log-probabilities."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dstrain.distributed.devices import to_device
from dstrain.errors import UserError
from dstrain.kernels.cross_entropy import linear_cross_entropy, token_cross_entropies
from dstrain.kernels.cross_entropy_hessian import twice_differentiable_cross_entropy
from dstrain.kernels.divergence import Head, cross_entropy_and_divergence
from dstrain.kernels.sdpa import without_cudnn_attention
from dstrain.models.attention.packing import Packing
from dstrain.models.choosing import score_columns, score_targets
from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.model_types import model_type_of
from dstrain.models.hf.warning import warn_once
from dstrain.models.network import Network
from dstrain.models.rotary import short_context
from dstrain.storage.tensors import Renamed, TensorSource

log = logging.getLogger(__name__)

Perturbation = Callable[[Tensor, Packing, int], Tensor]
"""A change to the input embeddings: (embeddings [tokens, width], their packing, side) -> new embeddings.

`side` is 0 for the decoder's inputs, and 1 for the encoder's. NEFTune and learned instructions use this.
"""


@dataclass(frozen=True)
class Predictions:
    """A teacher-forced batch: the model's inputs, and the tokens to predict. All of it is on the host."""

    sources: Sequence[np.ndarray]
    """Each example's encoder input ids. Empty for a causal model."""
    inputs: Sequence[np.ndarray]
    """Each example's decoder input ids."""
    places: np.ndarray
    """[targets]: the position whose logits predict each target, among `inputs` laid end to end."""
    targets: np.ndarray
    """[targets]: the ids to predict."""

    def one_by_one(self) -> Iterator["Predictions"]:
        """Yield a batch for each example."""
        start = 0
        for index, ids in enumerate(self.inputs):
            own = (start <= self.places) & (self.places < start + len(ids))
            yield Predictions(
                self.sources[index : index + 1], [ids], self.places[own] - start, self.targets[own]
            )
            start += len(ids)


class AutoregressiveNetwork(Network):
    """The base of causal and seq2seq networks, which compute their losses by one of two paths.

    A model type that has a row in `MODEL_TYPES` runs on packed sequences, with the fused loss. Any other
    takes the plain path: its own forward pass, on padded batches and with all the logits at once.
    """

    reference: "Frozen"
    """The frozen starting model. It exists only after `add_reference`, for a method that asks for it."""

    def __init__(self, architecture: Architecture, model: Any, heads: Mapping[str, nn.Module]) -> None:
        self.packs = self.obstacle(architecture) is None
        super().__init__(architecture, model, heads)
        self.batches = self.packs or (self.model_type.pads and not _depends_on_length(architecture.config))

    @classmethod
    def obstacle(cls, architecture: Architecture) -> str | None:
        """Return why the model must take the plain path, or None if it can be packed."""
        config = architecture.config
        if model_type_of(config).family != architecture.family:
            return f"packing has not been shown to leave a {config.model_type} model's results unchanged"
        if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
            return "its attention is not causal"
        return model_type_of(config).obstacle(config)

    @classmethod
    def attention_for(cls, architecture: Architecture) -> str | None:
        return None if cls.obstacle(architecture) else cls.packed_attention

    @classmethod
    def check(cls, architecture: Architecture) -> None:
        if type(architecture.config) not in cls.auto_class._model_mapping:
            raise UserError(
                f"{architecture.name} is a {architecture.config.model_type} model, "
                "which does not turn text into text."
            )
        if refusal := model_type_of(architecture.config).refusal(architecture.config):
            raise UserError(
                f"{architecture.name} is a {architecture.config.model_type} model, which dstrain cannot "
                f"train: {refusal}. Choose another model."
            )
        if obstacle := cls.obstacle(architecture):
            warn_once(
                log,
                "The model takes the plain path, with padded batches and whole logits: "
                f"{obstacle}. That is slower, and needs more memory.",
            )

    @abstractmethod
    def packed_states(self, batch: Predictions, perturb: Perturbation | None) -> Tensor:
        """Return the last hidden states of all the inputs, laid end to end: [tokens, width]."""

    def shared_states(self, batch: Predictions) -> Tensor:
        """Return the states that predict the targets. A family may read once what neighbours share."""
        return self._states(batch)

    @abstractmethod
    def padded_logits(self, batch: Predictions, perturb: Perturbation | None) -> Tensor:
        """Return the logits of the model's own forward pass: [examples, longest input, vocabulary]."""

    def loss(self, batch: Predictions, weights: Tensor, perturb: Perturbation | None = None) -> Tensor:
        """Return the sum of the targets' cross-entropies, weighted by `weights` [targets]."""
        return self._loss(linear_cross_entropy, batch, weights, perturb)

    def twice_differentiable_loss(
        self, batch: Predictions, weights: Tensor, perturb: Perturbation | None = None
    ) -> Tensor:
        """Return `loss` by kernels that have a double backward, for Hessian-vector products."""
        with sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
            return self._loss(twice_differentiable_cross_entropy, batch, weights, perturb)

    def loss_with_divergence(
        self, batch: Predictions, weights: Tensor, kl_weight: float, perturb: Perturbation | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return `loss` plus `kl_weight` times KL(model || reference), and that divergence, detached.

        The divergence is summed over the targets with the same `weights`. The reference is not perturbed.
        """
        reference, targets = self.reference.network, self._target_rows(batch)
        with torch.no_grad():
            theirs = reference._states(batch) if self.packs else reference._logits(batch).log_softmax(1)
        if not self.packs:
            log_p = self._logits(batch, perturb).log_softmax(1)
            divergence = weights @ (log_p.exp() * (log_p - theirs)).sum(1)
            cross_entropy = weights @ F.nll_loss(log_p, targets, reduction="none")
            return cross_entropy + kl_weight * divergence, divergence.detach()

        def with_both_heads(ours: Head, *other: Any) -> tuple[Tensor, Tensor]:
            return cross_entropy_and_divergence(
                ours, Head(*other), targets, weights, kl_weight, softcap=self.softcap
            )

        return self.through_head(
            self._states(batch, perturb),
            lambda *ours: reference.through_head(theirs, partial(with_both_heads, Head(*ours))),
        )

    @torch.no_grad()
    def log_probabilities(self, batch: Predictions) -> Tensor:
        """Return the log-probability of each target, [targets], without a gradient."""
        targets = self._target_rows(batch)
        if not self.packs:
            return -F.cross_entropy(self._logits(batch), targets, reduction="none")
        losses = partial(token_cross_entropies, targets=targets, softcap=self.softcap)
        return -self.through_head(self.shared_states(batch), losses)

    @torch.no_grad()
    def score_targets(self, batch: Predictions) -> tuple[Tensor, Tensor]:
        """Return `log_probabilities`, and whether each target is the token that greedy search would take."""
        if not self.packs:
            return score_columns(self._logits(batch), self._target_rows(batch))
        targets = to_device(batch.targets.astype(np.int64), self.device)
        return score_targets(self, self.shared_states(batch), targets)

    def trim_vocabulary(self, kept: np.ndarray) -> None:
        if not self.packs:
            raise UserError(
                f"model.trim_vocab does not work on the plain path, which {self.architecture.name} takes. "
                "Set it to false."
            )
        super().trim_vocabulary(kept)
        self.model.config.vocab_size = len(kept)

    def embed(self, sequences: Sequence[np.ndarray]) -> Tensor:
        """Return the input embeddings of the sequences of ids, laid end to end: [tokens, width]."""
        ids = to_device(np.concatenate(sequences, dtype=np.int64), self.device)
        return self.model.get_input_embeddings()(self.vocabulary.rows(ids))

    def _loss(
        self, fused: Callable[..., Tensor], batch: Predictions, weights: Tensor, perturb: Perturbation | None
    ) -> Tensor:
        targets = self._target_rows(batch)
        if not self.packs:
            return weights @ F.cross_entropy(self._logits(batch, perturb), targets, reduction="none")
        loss = partial(fused, targets=targets, token_weights=weights, softcap=self.softcap)
        return self.through_head(self._states(batch, perturb), loss)

    def _target_rows(self, batch: Predictions) -> Tensor:
        return self.vocabulary.rows(to_device(batch.targets.astype(np.int64), self.device))

    def _states(self, batch: Predictions, perturb: Perturbation | None = None) -> Tensor:
        """Return the hidden states that predict the targets, on the packed path: [targets, width]."""
        return self.packed_states(batch, perturb).index_select(0, to_device(batch.places, self.device))

    @without_cudnn_attention()
    def _logits(self, batch: Predictions, perturb: Perturbation | None = None) -> Tensor:
        """Return the fp32 logits that predict the targets, on the plain path: [targets, vocabulary]."""
        if not self.batches and len(batch.inputs) > 1:
            return torch.cat([self._logits(one, perturb) for one in batch.one_by_one()])
        places = Padded(batch.inputs, self.device).slots[to_device(batch.places, self.device)]
        return self.padded_logits(batch, perturb).flatten(0, 1).index_select(0, places).float()


def _depends_on_length(config: Any) -> bool:
    """Whether padding can change the logits: by LongRoPE's switch, or by how sparse attention breaks ties."""
    return bool(short_context(config)) or "indexed_attention" in (getattr(config, "layer_types", None) or ())


class Frozen(nn.Module):
    """Wraps a network so that it has no gradients, and stays in eval mode when its parent trains."""

    def __init__(self, network: AutoregressiveNetwork) -> None:
        super().__init__()
        self.network = network.eval().requires_grad_(False)

    def train(self, mode: bool = True) -> "Frozen":
        return self


class Padded:
    """Sequences as a right-padded batch on the device: `ids` and `mask` are [sequences, longest]."""

    def __init__(self, sequences: Sequence[np.ndarray], device: torch.device) -> None:
        self.packing = Packing([len(sequence) for sequence in sequences], device)
        real = np.arange(self.packing.longest) < self.packing.lengths[:, None]
        ids = np.zeros(real.shape, dtype=np.int64)
        ids[real] = np.concatenate(sequences)
        self.ids, self.mask = to_device(ids, device), to_device(real.astype(np.int64), device)
        self.slots = to_device(np.flatnonzero(real), device)
        """For each real token, its place in the flattened rows."""


@contextmanager
def perturbing(
    embeddings: Sequence[nn.Module], sides: Sequence[tuple[int, Padded]], perturb: Perturbation | None
) -> Iterator[None]:
    """Apply `perturb` to the embeddings within a transformers model's own forward pass, through hooks.

    Args:
        embeddings: The model's input embedding modules.
        sides: Each side's number (see `Perturbation`) and its batch, in the order that the model embeds them.
        perturb: It gets the real tokens alone, packed. None changes nothing.
    """
    waiting = list(sides)

    def hook(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if not (waiting and perturb):
            return output
        side, rows = waiting.pop(0)
        flat = output.flatten(0, 1)
        return flat.index_copy(0, rows.slots, perturb(flat[rows.slots], rows.packing, side)).view_as(output)

    handles = [module.register_forward_hook(hook) for module in set(embeddings)]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def add_reference(network: Any, weights: TensorSource) -> tuple[dict[str, nn.Parameter], TensorSource]:
    """Give a network on the meta device a frozen copy of itself, as `network.reference`.

    Returns the copy's parameters, and the source to read them from, which is `weights` renamed. No checkpoint
    holds frozen parameters, so every start reads them from the base model again.
    """
    copy = network.weightless_copy()
    network.reference = Frozen(copy)
    own_names = {f"reference.{name}": name for name in copy.weights()}
    return {name: copy.get_parameter(own) for name, own in own_names.items()}, Renamed(weights, own_names)
