"""Run a method's forward and backward passes on the sharded network, one micro-batch at a time."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import torch
import xxhash
from torch import Tensor

from dstrain.checkpoint.shards import Snapshot
from dstrain.config.schema import TrainConfig
from dstrain.data.batches import MicroBatch, micro_batches
from dstrain.data.example import Example
from dstrain.data.tokens import Tokens
from dstrain.distributed.ranks import Ranks
from dstrain.engine.zero import Engine
from dstrain.evaluation.answers import Answer
from dstrain.evaluation.asking import ask
from dstrain.methods.base import Method, Request, Term
from dstrain.models.finite import BrokenModel
from dstrain.models.network import Network
from dstrain.models.randomness import LayerDrop
from dstrain.models.routing import weighted_sum
from dstrain.runs.record import KEPT_IDS, METHOD_STATE


@dataclass(frozen=True)
class TrainModule:
    """A training method together with the network and the ZeRO-3 engine that it trains, on one rank.

    `accumulate`, `eval_losses`, `generate` and `answer` issue collectives, so every rank must call them with
    the same examples. All but `generate` then take this rank's part of those examples.
    """

    method: Method
    network: Network
    engine: Engine
    config: TrainConfig
    ranks: Ranks
    layer_drop: LayerDrop | None = None

    def accumulate(self, examples: Sequence[Tokens], step: int) -> dict[str, Tensor]:
        """Run forward and backward on this rank's micro-batches of a step, without updating the weights.

        Returns:
            This rank's share of `loss` and, if the loss has several terms, of each `<term>_loss`. The shares
                of all ranks sum to the step's losses. A mixture of experts adds `router_loss`, which is
                trained on but is no part of `loss`.
        """
        self._set_training(True)
        terms = self.method.terms_at(examples, self.config.seed, step)
        shares, tokens = [], sum(map(len, examples))
        if (router_weight := self.config.router_loss_weight) is None:
            router_weight = self.network.routing.default_weight
        for index, batch in enumerate(self._prepared_batches(examples, step)):
            self._seed_dropout(step, index)
            with self.network.routing.recording(enabled=router_weight > 0) as passes:
                losses = self._losses(batch, terms)
            objective = losses["loss"]
            if router_weight:
                lengths = [0 if batch.filler else len(example) for example in batch.examples]
                losses["router_loss"] = weighted_sum(passes, lengths, self.ranks.device) / tokens
                objective = objective + router_weight * losses["router_loss"]
            self.engine.backward(objective)
            shares.append({name: loss.detach() for name, loss in losses.items()})
        return _total(shares)

    @torch.no_grad()
    def eval_losses(self, examples: Sequence[Tokens]) -> dict[str, float]:
        """Return the losses on `examples`, summed over the ranks, with no dropout and no gradient.

        A method's random noise is that of step 0, so repeated measurements are comparable.
        """
        self._set_training(False)
        terms = self.method.terms_at(examples, self.config.seed, step=0)
        share = _total([self._losses(batch, terms) for batch in self._prepared_batches(examples, step=0)])
        return dict(zip(share, self.ranks.sum(list(share.values())), strict=True))

    @torch.no_grad()
    def generate(self, examples: Sequence[Example], decoding: object) -> list[str]:
        """Generate a response to each prompt, with `decoding` settings that the method has made.

        Every rank decodes every prompt, so all run the same all-gathers however long the responses are.
        """
        self._set_training(False)
        request = Request(examples, range(len(examples)), decoding, self.config.micro_batch_tokens)
        generations = self.engine.forward(partial(self.method.generate, self.network, request))
        self.ranks.watchdog.progress()
        return [generation.text for generation in generations]

    @torch.no_grad()
    def answer(self, request: Request, field: str) -> list[Answer] | None:
        """Fill a field of each row's `Answer` as `evaluate` does, each rank for every Nth row.

        Returns:
            All the answers in order, on every rank, or None if the model's output for a row is not finite.
        """
        self._set_training(False)
        rank, size, head = self.ranks.rank, self.ranks.size, self.network.model.get_output_embeddings()
        own = replace(request, examples=request.examples[rank::size], keys=request.keys[rank::size])

        def work() -> list[Answer] | None:
            try:
                return ask(self.method, self.network, own, [field]) if own.examples else []
            except BrokenModel:
                return None

        with (
            self.engine.independent_passes() as check_in,
            self.network.as_unsharded(),
            head.register_forward_hook(lambda *_: check_in()),
            _keeping_random_state(),
        ):
            answers = self.engine.forward(work)
        if None in (shares := self.ranks.gather(answers)):
            return None
        return [cast(list, shares[index % size])[index // size] for index in range(len(request.examples))]

    def micro_batches(self, examples: Sequence[Tokens], step: int) -> list[MicroBatch]:
        """Split a step's examples among the ranks, and return this rank's micro-batches."""
        return micro_batches(
            examples,
            self.method.cost,
            seed=self.config.seed,
            step=step,
            rank=self.ranks.rank,
            ranks=self.ranks.size,
            budget=self.config.micro_batch_tokens if self.network.batches else 1,
        )

    def state(self) -> tuple[Snapshot, dict[str, Tensor]]:
        """Return what a checkpoint stores: this rank's shards, and the extras that all ranks have alike.

        The extras are the method's state and the token ids that a trimmed vocabulary keeps.
        """
        extras = {METHOD_STATE + name: tensor for name, tensor in self.method.state().items()}
        return self.engine.snapshot(), extras | {KEPT_IDS: self.network.vocabulary.kept}

    def _prepared_batches(self, examples: Sequence[Tokens], step: int) -> list[MicroBatch]:
        batches = self.micro_batches(examples, step)
        self.method.prepare_batches(batches, self.ranks.device)
        return batches

    def _losses(self, batch: MicroBatch, terms: dict[str, Term]) -> dict[str, Tensor]:
        """Run one forward pass, and return the micro-batch's share of each loss. A filler's share is 0."""
        sums = self.engine.forward(partial(self.method.loss, self.network, batch))
        self.ranks.watchdog.progress()
        shares = {
            name: sums[name] * (0.0 if batch.filler else 1 / term.divisor) for name, term in terms.items()
        }
        total = torch.stack([terms[name].weight * share for name, share in shares.items()]).sum()
        return {"loss": total, **{f"{name}_loss": share for name, share in shares.items() if len(terms) > 1}}

    def _seed_dropout(self, step: int, micro_batch: int) -> None:
        """Seed PyTorch from the position in the run, so that a resume needs no saved generator state."""
        key = f"{self.config.seed} {step} {self.ranks.rank} {micro_batch}"
        torch.manual_seed(xxhash.xxh32_intdigest(key.encode()))
        if self.layer_drop:
            self.layer_drop.seed(self.config.seed, step)

    def _set_training(self, training: bool) -> None:
        if self.network.training != training:
            self.network.train(training)


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Undo a plug-in's draws from the host's global generators. Training seeds the device's at each step."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python)
    np.random.set_state(numpy)


def _total(shares: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([share[name] for share in shares]).sum() for name in shares[0]}
