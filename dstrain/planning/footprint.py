"""Trace a method's loss on the meta device, for a micro-batch's activation memory, all-gathers and FLOPs."""

import itertools
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.modeling_layers import GradientCheckpointingLayer

from dstrain.distributed.memory import return_freed_memory
from dstrain.engine.units import disjoint_units, gather_units
from dstrain.errors import first_line
from dstrain.models.autoregressive import add_reference
from dstrain.models.hf.model_types import size_of
from dstrain.models.network import Network
from dstrain.planning.fake_ops import fake_fused_ops, fake_meta_values
from dstrain.planning.flops import FlopCounter, active_share
from dstrain.planning.synthetic import synthetic_meta_model
from dstrain.planning.workload import Workload

_USUAL_WIDTHS_KEPT = 24
"""For each token, a Transformer layer saves about this many vectors of the model's hidden size."""
_USUAL_CALLS = 70
"""A Transformer layer's forward pass calls about this many operators."""


@dataclass(frozen=True)
class ParameterCounts:
    """The sizes of a network's parameters, as numbers of elements."""

    of_model: int
    """The parameters of the language model alone."""
    total: int
    """All parameters, with the method's heads."""
    trained: int
    largest: int
    """The largest single weight, usually the embedding matrix."""
    largest_trained: int
    layer: int
    """The largest group of more than two weights that is all-gathered as a unit, usually a layer."""
    vocabulary: int
    """The number of rows of the vocabulary head."""
    head: int
    """The weight of the vocabulary head."""
    head_is_trained: bool
    head_is_tied: bool

    @classmethod
    def of(cls, network: Network) -> "ParameterCounts":
        """Count a network's parameters. They must not be sharded yet."""
        weights = network.weights().values()
        trained = [weight.numel() for weight in weights if weight.requires_grad]
        units = gather_units(network).values()
        head = network.model.get_output_embeddings().weight
        return cls(
            of_model=sum(weight.numel() for weight in network.model.parameters()),
            total=sum(weight.numel() for weight in weights),
            trained=sum(trained),
            largest=max(weight.numel() for weight in weights),
            largest_trained=max(trained),
            layer=max((sum(w.numel() for w in unit) for unit in units if len(unit) > 2), default=0),
            vocabulary=len(head),
            head=head.numel(),
            head_is_trained=head.requires_grad,
            head_is_tied=head is network.model.get_input_embeddings().weight,
        )


@dataclass
class Footprint:
    """The activation memory, all-gathers and FLOPs of a job's fullest micro-batch."""

    weights: ParameterCounts
    tokens: int
    """The micro-batch's tokens, counted as for `train.micro_batch_tokens`."""
    packs: bool
    """Whether the network packs examples. If not, it pads them and holds all their logits at once."""
    scored: int = 0
    """The number of positions that reach the vocabulary head."""
    operations: float = 0
    """The useful FLOPs of the forward and backward passes."""
    gathers: list[int] = field(default_factory=list)
    """The size, in elements, of each unit of weights that the forward and backward passes need, in order."""
    calls: int = 0
    """The number of operator calls in the forward pass."""
    scores: int = 0
    """The number of elements in all attention matrices."""
    kept: int = 0
    """The activation memory: the bytes saved for the backward pass."""
    layers: list[int] = field(default_factory=list)
    """The bytes of `kept` that belong to each layer, which gradient checkpointing frees."""
    layer_inputs: int = 0
    """The bytes of the layers' inputs, which gradient checkpointing keeps instead."""
    obstacle: str | None = None
    """The error that stopped the trace, if one did. The figures are then rough guesses."""


def trace(workload: Workload, dtype: torch.dtype, device: str) -> Footprint:
    """Run the loss of the workload's fullest micro-batch on the meta device, and return its footprint.

    `device`, "cpu" or "cuda", is where the job would run. If the loss raises, the footprint is guessed from
    the model's sizes, and `obstacle` says why.
    """
    return_freed_memory()  # each weight is allocated for a moment, and the heap would keep their addresses
    spec, meta_model = workload.spec, synthetic_meta_model(workload.spec)
    network = meta_model.network
    if spec.config.model.trim_vocab:
        network.trim_vocabulary(spec.used_ids())
    footprint = Footprint(ParameterCounts.of(network), workload.tokens, network.packs)
    if spec.method.needs_reference:
        add_reference(network, meta_model.weights)
    network.to("meta", dtype).train()
    try:
        _run(workload, network, footprint, dtype, device)
    except Exception as error:  # a user's own method may need values, or ranks
        guess = _guess(workload, footprint, dtype.itemsize, active_share(network))
        return replace(guess, obstacle=first_line(error))
    return footprint


def _run(workload: Workload, network: Network, footprint: Footprint, dtype: torch.dtype, device: str) -> None:
    method, batch = workload.spec.method, workload.batch
    counted = {weight.untyped_storage()._cdata: weight for weight in network.parameters()}

    unit_of = {id(weight): unit for unit in disjoint_units(network) for weight in unit}
    used: list[list[Any]] = []
    saved: list[list[Any]] = []

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage._cdata not in counted:
            counted[storage._cdata] = tensor  # type: ignore[assignment]
            footprint.kept += storage.nbytes()
        elif unit := unit_of.get(id(counted[storage._cdata])):
            saved.append(unit)
        return tensor

    def gather(weights: list[Any], *_: Any) -> None:
        used.extend(unit_of[id(weight)] for weight in weights)

    def enter_layer(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        footprint.layers.append(-footprint.kept)
        footprint.layer_inputs += torch.is_grad_enabled() * sum(states.nbytes for states in inputs[:1])

    def leave_layer(*_: Any) -> None:
        footprint.layers[-1] += footprint.kept

    for module, weights in gather_units(network).items():
        module.register_forward_pre_hook(partial(gather, weights))
    for module in network.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.register_forward_pre_hook(enter_layer)
            module.register_forward_hook(leave_layer)
    flops = FlopCounter(method, network)
    saving = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with (
        torch.enable_grad(),
        saving,
        fake_meta_values(),
        fake_fused_ops(device, dtype) as scores,
        _Counting() as operators,
    ):
        method.loss(network, batch)
    turns = [next(turn) for _, turn in itertools.groupby([*used, *reversed(saved)], key=id)]
    footprint.gathers = [sum(weight.numel() for weight in unit) for unit in turns]
    footprint.calls = operators.count
    footprint.scores, footprint.scored = sum(scores), flops.head_rows
    footprint.operations = flops.collect([batch])


class _Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        self.count += 1
        return operator(*arguments, **(options or {}))


def _guess(workload: Workload, known: Footprint, element_bytes: int, active: float) -> Footprint:
    config, weights, tokens = workload.spec.method.architecture.config, known.weights, known.tokens
    states = tokens * size_of(config, "hidden_size") * element_bytes
    layers = [_USUAL_WIDTHS_KEPT * states] * max(1, size_of(config, "num_hidden_layers"))
    return Footprint(
        weights,
        tokens,
        known.packs,
        scored=tokens,
        operations=active * tokens * (4 * weights.total + 2 * weights.trained),
        gathers=[weights.total // len(layers)] * 2 * len(layers),
        calls=_USUAL_CALLS * len(layers),
        scores=tokens * workload.longest * size_of(config, "num_attention_heads") * len(layers),
        kept=sum(layers),
        layers=layers,
        layer_inputs=states * len(layers),
    )
