"""Gradients and exact Hessian-vector products on ZeRO-3 shards, separate from the engine's own gradients.

DeepSpeed's hooks do not survive a double backward. So these passes run on a copy of the network that has no
weights and no DeepSpeed hooks. The copy all-gathers the engine's shards a layer at a time, and keeps only the
latest layer.

No weight is a leaf of the autograd graph, because its unsharded gradient would then stay in memory until the
second backward pass. Instead all weights depend on one scalar leaf, ε in L(θ + εv). The first backward pass
builds the graph of dL/dε = ⟨∇L, v⟩. The second all-gathers v a layer at a time, and adds each layer's part of
Hv to this rank's shards at once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers.pytorch_utils import Conv1D

from dstrain.distributed.ranks import Ranks
from dstrain.engine.collectives import AllGather, Reducer, concat_shards
from dstrain.engine.internals import is_gathered, shard_of
from dstrain.engine.units import disjoint_units
from dstrain.kernels.matmul import linear

Loss = Callable[[], Tensor]
"""A function that runs `ShardedHvp.network` on one micro-batch, and returns its part of the total loss."""


class ShardedHvp:
    """Computes gradients and exact Hessian-vector products of a loss, on weights that ZeRO-3 has sharded.

    A method gets one from `MethodContext.hvp`. Its losses must run on `hvp.network`, a copy of the network in
    eval mode that reads the engine's current weights. The engine's own gradients are not touched.

    A vector over the trainable weights is a flat fp32 tensor of `hvp.size` elements, which holds this rank's
    shard of each weight. All ranks must make the same calls, with the same number of losses.

    Example:
        >>> from functools import partial
        >>> import torch
        >>> from dstrain.methods.sft.method import Sft
        >>> class Sharpness(Sft):
        ...     '''Logs g·Hg / g·g, the curvature of the summed loss along its gradient g.'''
        ...
        ...     needs_hvp = True
        ...
        ...     def start(self, context):
        ...         self.context = context
        ...
        ...     def before_step(self, examples, step):
        ...         hvp, ranks = self.context.hvp, self.context.ranks
        ...
        ...         def loss(batch):
        ...             scored = self.scored(batch.examples, ranks.device)
        ...             return (not batch.filler) * hvp.network.twice_differentiable_loss(*scored)
        ...
        ...         losses = [partial(loss, batch) for batch in self.context.micro_batches(examples, step)]
        ...         gradient, _ = hvp.gradient(losses)
        ...         product, unused = torch.zeros_like(gradient), gradient.new_zeros(1, requires_grad=True)
        ...         hvp.curvature(losses, unused)(gradient, product)
        ...         above, below = ranks.sum([gradient @ product, gradient @ gradient])
        ...         return {"sharpness": above / below}
    """

    def __init__(self, network: nn.Module, copy: Any, ranks: Ranks, dtype: torch.dtype) -> None:
        """Connect `copy` to the weights of `network`, which the engine will shard.

        Both must still be on the meta device. `copy` becomes `self.network`.
        """
        self.network, self.ranks, self.dtype = copy.eval(), ranks, dtype
        self.epsilon = torch.zeros((), device=ranks.device, requires_grad=True)
        self.direction: Tensor | None = None
        """Internal: the vector v, during a second backward pass."""
        self.sums: Tensor | None = None
        """Internal: the vector to which a backward pass adds the weights' gradients, if they are wanted."""
        self.gathered: Any = WeakIdKeyDictionary()
        """Internal: maps the storage of each live all-gathered tensor to its `_Weight`."""
        self.size, weights = 0, {}
        for parameter in network.parameters():
            share = math.ceil(parameter.numel() / ranks.size) if parameter.requires_grad else 0
            weights[id(parameter)] = _Weight(self, parameter, parameter.shape, self.size, share)
            self.size += share
        units = [[weights[id(parameter)] for parameter in unit] for unit in disjoint_units(network)]
        self.unit_of = {weight: unit for unit in units for weight in unit}
        self.whole: dict[_Weight, Tensor] = {}
        """Internal: the unsharded weights of the layer that was all-gathered last."""
        self.whole_direction: dict[_Weight, Tensor] = {}
        bucket_size = 12 * copy.model.get_input_embeddings().weight.shape[1] ** 2  # about a layer
        self.reducer = Reducer(ranks.size, torch.float32, bucket_size, self._add_to_sums)
        for module, original in zip(copy.modules(), network.modules(), strict=True):
            own = original.named_parameters(recurse=False, remove_duplicate=False)
            self._connect(module, {name: weights[id(parameter)] for name, parameter in own})
        copy.to(ranks.device)

    def gradient(self, losses: Sequence[Loss]) -> tuple[Tensor, Tensor]:
        """Compute the gradient ∇L, where L is the sum of the losses of all ranks.

        Args:
            losses: A function for each of this rank's micro-batches, which runs `hvp.network` and returns a
                scalar loss.

        Returns:
            This rank's shard of ∇L as a vector, and the sum of this rank's losses.
        """
        gradient, shares = torch.zeros(self.size, device=self.ranks.device), []
        for loss in losses:
            with self._passes(sums=gradient):
                share = loss()
                torch.autograd.grad(share, self.epsilon, allow_unused=True)
            shares.append(share.detach())
        return gradient, torch.stack(shares).sum()

    def curvature(self, losses: Sequence[Loss], other: Tensor) -> Callable[[Tensor, Tensor | None], Tensor]:
        """Build a function for the Hessian-vector products and mixed second derivatives of the loss L.

        Args:
            losses: As for `gradient`, but twice differentiable. A single loss is run once, and its graph is
                reused. Several losses are run again for each product.
            other: A tensor that requires gradients and on which the losses may depend, such as a learned
                prompt.

        Returns:
            A function `multiply(v, product)` of this rank's shard of a vector v. It returns this rank's part
            of ∂⟨∇L, v⟩/∂`other`, and adds this rank's shard of Hv to the vector `product`. Pass None as
            `product` to skip Hv, but only in the last call, since that frees a reused graph.
        """
        kept = self._directional_derivative(losses[0]) if len(losses) == 1 else None  # serves every product

        def multiply(direction: Tensor, product: Tensor | None) -> Tensor:
            mixed = torch.zeros_like(other)
            inputs = [other] if product is None else [other, self.epsilon]
            for loss in losses:
                slope = self._directional_derivative(loss) if kept is None else kept
                with self._passes(direction, product):
                    keep = kept is not None and product is not None
                    mixed += torch.autograd.grad(slope, inputs, retain_graph=keep, materialize_grads=True)[0]
                del slope
            return mixed

        return multiply

    def _directional_derivative(self, loss: Loss) -> Tensor:
        """Run the forward and the first backward pass, and return dL/dε with its graph."""
        with self._passes():
            return torch.autograd.grad(loss(), self.epsilon, create_graph=True)[0]

    @contextmanager
    def _passes(self, direction: Tensor | None = None, sums: Tensor | None = None) -> Iterator[None]:
        self.direction, self.sums = direction, sums
        try:
            # One thread numbers all nodes, so every rank runs them, and their collectives, in one order.
            with (
                torch.enable_grad(),
                torch.autograd.set_multithreading_enabled(False),
                torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack()),
            ):
                yield
            self.reducer.finish()
        finally:
            self.direction = self.sums = None
            self.whole, self.whole_direction = {}, {}
        self.ranks.watchdog.progress()

    def join(self, shards: dict["_Weight", Tensor]) -> dict["_Weight", Tensor]:
        """All-gather these shards in one collective, and return each weight's unsharded tensor."""
        own = concat_shards(list(shards.values()), self.ranks.device, self.dtype)
        wholes = AllGather(own, [weight.shape for weight in shards], self.ranks.size).result()
        return dict(zip(shards, wholes, strict=True))

    def _add_to_sums(self, weights: list["_Weight"], shards: list[Tensor]) -> None:
        assert self.sums is not None
        for weight, shard in zip(weights, shards, strict=True):
            weight.part_of(self.sums).add_(shard)

    def _pack(self, saved: Tensor) -> Callable[[], Tensor]:
        """Save a tensor for backward. An all-gathered weight is not kept, but all-gathered again on use."""
        if (weight := self.gathered.get(saved.untyped_storage())) is None:
            return saved.detach().detach
        view = saved.shape, saved.stride(), saved.storage_offset()
        return lambda: weight.gather().as_strided(*view)

    def _connect(self, module: Any, weights: dict[str, "_Weight"]) -> None:
        """Empty the parameters of one module of the copy, and make it all-gather `weights` when it runs."""
        empty = dict.fromkeys(weights, torch.empty(0, dtype=self.dtype, device=self.ranks.device))
        module._parameters.update({name: nn.Parameter(empty[name], False) for name in weights})
        if type(module).forward in (nn.Linear.forward, Conv1D.forward):
            module.forward = partial(
                _linear_layer, isinstance(module, Conv1D), weights["weight"], weights.get("bias")
            )
        elif weights:

            def fill(*_: Any) -> None:
                module._parameters.update({name: weight.tracked() for name, weight in weights.items()})

            module.register_forward_pre_hook(fill)
            module.register_forward_hook(lambda *_: module._parameters.update(empty), always_call=True)


@dataclass(frozen=True, eq=False)
class _Weight:
    """One parameter of the engine's network, and the place of its shard in a flat vector."""

    hvp: ShardedHvp
    parameter: Any
    shape: torch.Size
    start: int
    share: int
    """The number of elements that the weight has in each rank's vector: 0 if the weight is frozen."""

    @property
    def epsilon(self) -> Tensor | None:
        return self.hvp.epsilon if self.share else None

    def tracked(self) -> Tensor:
        return _Gather.apply(self.epsilon, self)

    @property
    def is_whole(self) -> bool:
        """Whether the engine currently holds the weight unsharded."""
        return is_gathered(self.parameter)

    def part_of(self, vector: Tensor) -> Tensor:
        return vector.narrow(0, self.start, self.share)

    def gather(self) -> Tensor:
        hvp = self.hvp
        if self.is_whole:
            return self.parameter.detach()
        if self not in hvp.whole:
            hvp.whole.clear()
            unit = [weight for weight in hvp.unit_of[self] if not weight.is_whole]
            hvp.whole = hvp.join({weight: shard_of(weight.parameter) for weight in unit})
            hvp.gathered.update({w.untyped_storage(): weight for weight, w in hvp.whole.items()})
        return hvp.whole[self].detach()

    def direction(self) -> Tensor:
        hvp = self.hvp
        assert hvp.direction is not None
        if hvp.ranks.size == 1:
            return self.part_of(hvp.direction).to(hvp.dtype).view(self.shape)
        if self not in hvp.whole_direction:
            hvp.whole_direction.clear()
            unit = [weight for weight in hvp.unit_of[self] if weight.share]
            hvp.whole_direction = hvp.join({weight: weight.part_of(hvp.direction) for weight in unit})
        return hvp.whole_direction[self].detach()

    def add_gradient(self, compute: Callable[[], Tensor]) -> None:
        if self.hvp.sums is not None:
            self.hvp.reducer.add(self, compute())


def _linear_layer(transposed: bool, weight: _Weight, bias: _Weight | None, states: Tensor) -> Tensor:
    rows = _Linear.apply(states.reshape(-1, states.shape[-1]), weight.epsilon, weight, transposed)
    return (rows if bias is None else rows + bias.tracked()).unflatten(0, states.shape[:-1])


class _Linear(torch.autograd.Function):
    """Computes rows @ Wᵀ, or rows @ W if `transposed`. The backward pass is another `_Linear`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, epsilon: Tensor | None, weight: _Weight, transposed: bool) -> Tensor:
        ctx.weight, ctx.transposed = weight, transposed
        ctx.save_for_backward(rows if weight.share else None)
        return linear(rows, weight.gather().T if transposed else weight.gather())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, grad_rows, slope = ctx.weight, None, None
        if weight.share:
            left, right = (*ctx.saved_tensors, grad) if ctx.transposed else (grad, *ctx.saved_tensors)
            if torch.is_grad_enabled():
                slope = _LinearSlope.apply(left, right, weight)
            else:
                weight.add_gradient(lambda: linear(left.T, right.T))
        if ctx.needs_input_grad[0]:
            grad_rows = _Linear.apply(grad, weight.epsilon, weight, not ctx.transposed)
        return grad_rows, slope, None, None


class _LinearSlope(torch.autograd.Function):
    """Stands for ⟨leftᵀ @ right, V⟩. Only its derivatives are used, so the forward pass returns 0."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, weight: _Weight) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(left, right)
        return torch.zeros_like(weight.hvp.epsilon)

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), direction = ctx.saved_tensors, ctx.weight.direction()
        want_left, want_right, _ = ctx.needs_input_grad
        grad_left = linear(right, direction) if want_left else None
        return grad_left, linear(left, direction.T) if want_right else None, None


class _Gather(torch.autograd.Function):
    """All-gathers a weight that is not a linear layer's matrix: an embedding, a head, a norm or a bias."""

    @staticmethod
    def forward(ctx: Any, epsilon: Tensor | None, weight: _Weight) -> Tensor:
        ctx.weight = weight
        return weight.gather()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return _Slope.apply(grad, ctx.weight), None
        ctx.weight.add_gradient(lambda: grad)
        return None, None


class _Slope(torch.autograd.Function):
    """Stands for ⟨grad, V⟩. Only its derivative is used, so the forward pass returns 0."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, weight: _Weight) -> Tensor:
        ctx.weight = weight
        return torch.zeros_like(weight.hvp.epsilon)

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.weight.direction(), None
