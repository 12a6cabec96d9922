"""The outer step of bilevel optimisation, which updates the instruction and leaves the model as it is."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dstrain.data.batches import MicroBatch
from dstrain.data.corpus import Corpus
from dstrain.data.order import ExampleOrder
from dstrain.data.steps import CorpusSteps
from dstrain.data.tokens import Tokens
from dstrain.methods.base import MethodContext
from dstrain.methods.bilevel.hypergradient import Diverged, hypergradient
from dstrain.methods.bilevel.instruction import Instruction
from dstrain.methods.bilevel.settings import BilevelSettings
from dstrain.methods.sft.method import Sft

log = logging.getLogger(__name__)

_MOST_NORM = 1.0
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class OuterStep:
    """Computes the hypergradient of the meta-test loss, and takes an Adam step on the instruction.

    All its passes run on `ShardedHvp`'s copy of the network, without dropout. Every rank holds the whole
    instruction, and makes the same update.
    """

    def __init__(
        self,
        instruction: Instruction,
        meta_test: Corpus,
        sft: Sft,
        settings: BilevelSettings,
        context: MethodContext,
    ) -> None:
        self._instruction = instruction
        self._sft, self._settings, self._context = sft, settings, context
        order = ExampleOrder(meta_test, context.seed, settings.outer_batch_size, None, "shuffled")
        self._meta_test = CorpusSteps(meta_test, order)
        self._adam = torch.optim.Adam(instruction.parameters(), settings.rate, fused=True)

    def __call__(self, examples: Sequence[Tokens], step: int) -> dict[str, Any]:
        """Take an outer step, with the inner loss on training step `step`'s `examples`. Return metrics.

        If the series diverges or the hypergradient is not finite, it warns and skips the update.
        """
        outer_gradient, share = self._outer_gradient(step)
        metrics: dict[str, Any] = {"outer_loss": self._add_up(share), "hypergrad_norm": None}
        try:
            self._backward(outer_gradient, examples, step)
        except Diverged as cause:
            self._warn(
                f"The Neumann series diverges at step {step}: {cause}. method.neumann_gamma must be below "
                f"2 / the Hessian's largest eigenvalue, so lower it from {self._settings.neumann_gamma:g}."
            )
            return metrics | {"neumann_diverged": True}
        norm = float(torch.nn.utils.clip_grad_norm_(self._instruction.parameters(), _MOST_NORM))
        if math.isfinite(norm):
            self._adam.step()
        else:
            self._warn(f"The hypergradient is not finite at step {step}.")
        self._adam.zero_grad()
        return metrics | {"hypergrad_norm": norm}

    def state(self) -> dict[str, Tensor]:
        """Return Adam's state for a checkpoint, under the keys `<parameter index>/<name>`."""
        each = self._adam.state_dict()["state"].items()
        return {f"{index}/{name}": moments[name] for index, moments in each for name in _MOMENTS}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore Adam's state from what `state` returned."""
        indices = {int(key.partition("/")[0]) for key in state}
        moments = {index: {name: state[f"{index}/{name}"].clone() for name in _MOMENTS} for index in indices}
        self._adam.load_state_dict(self._adam.state_dict() | {"state": moments})

    def _outer_gradient(self, step: int) -> tuple[Tensor, Tensor]:
        """Return this rank's shard of the next meta-test batch's gradient, and its share of that loss."""
        examples = self._meta_test(step // self._settings.inner_steps)
        network, share_of = self._context.hvp.network, self._shares(examples)
        batches = self._context.micro_batches(examples, step)

        def loss(batch: MicroBatch) -> Tensor:
            return share_of(batch) * self._sft.loss(network, batch)["tokens"]

        return self._context.hvp.gradient([partial(loss, batch) for batch in batches])

    def _backward(self, outer_gradient: Tensor, examples: Sequence[Tokens], step: int) -> None:
        """Leave the hypergradient, summed over the ranks, in the `.grad` of the instruction's parameters."""
        batches, share_of = self._context.micro_batches(examples, step), self._shares(examples)
        outputs = self._instruction([example for batch in batches for example in batch.examples])
        loose = outputs.detach().requires_grad_()
        losses, start = [], 0
        for batch in batches:
            rows = slice(start, start := start + len(batch.examples))
            losses.append(partial(self._inner_loss, batch, share_of(batch), loose, rows))
        multiply = self._context.hvp.curvature(losses, loose)
        steps, gamma = self._settings.neumann_steps, self._settings.neumann_gamma
        outputs.backward(hypergradient(outer_gradient, multiply, steps, gamma, self._add_up))
        for parameter in self._instruction.parameters():
            torch.distributed.all_reduce(parameter.grad)

    def _inner_loss(self, batch: Any, share: float, outputs: Tensor, rows: slice) -> Tensor:
        network = self._context.hvp.network
        examples, perturb = self._instruction.fill(network, batch.examples, outputs[rows])
        return share * network.twice_differentiable_loss(*self._sft.scored(examples, network.device), perturb)

    def _shares(self, examples: Sequence[Tokens]) -> Callable[[MicroBatch], float]:
        """Return a function that gives a micro-batch's loss its weight in the mean over all `examples`."""
        divisor = self._sft.terms(examples)["tokens"].divisor
        return lambda batch: 0.0 if batch.filler else 1 / divisor

    def _add_up(self, share: Tensor) -> float:
        return self._context.ranks.sum([share])[0]

    def _warn(self, cause: str) -> None:
        if self._context.ranks.is_main:
            log.warning(f"{cause} The instruction stays as it is, and the model trains on.")
