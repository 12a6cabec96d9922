"""A method and its sharded network: the passes over one step's examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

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
from dstrain.methods.base import Method, Request, Term
from dstrain.models.network import Network
from dstrain.runs.record import KEPT_IDS, METHOD_STATE


@dataclass(frozen=True)
class TrainModule:
    method: Method
    network: Network
    engine: Engine
    train: TrainConfig
    ranks: Ranks

    def accumulate(self, examples: Sequence[Tokens], step: int) -> dict[str, Tensor]:
        """Add up the step's gradient. Returns this rank's share of `loss` and of each `<term>_loss`."""
        self._set_training(True)
        terms = self.method.terms_at(examples, self.train.seed, step)
        shares = []
        for index, batch in enumerate(self._prepared_batches(examples, step)):
            self._seed_dropout(step, index)
            losses = self._losses(batch, terms)
            self.engine.backward(losses["loss"])
            shares.append({name: loss.detach() for name, loss in losses.items()})
        return _total(shares)

    @torch.no_grad()
    def measure(self, examples: Sequence[Tokens]) -> dict[str, float]:
        """The losses over all ranks without dropout. The noise is that of step 0, the same every time."""
        self._set_training(False)
        terms = self.method.terms_at(examples, self.train.seed, step=0)
        share = _total([self._losses(batch, terms) for batch in self._prepared_batches(examples, step=0)])
        return dict(zip(share, self.ranks.sum(list(share.values())), strict=True))

    @torch.no_grad()
    def generate(self, examples: Sequence[Example], decoding: object) -> list[str]:
        """Every rank answers every prompt, so all run the same passes however long the answers are."""
        self._set_training(False)
        request = Request(examples, range(len(examples)), decoding, self.train.micro_batch_tokens)
        generations = self.engine.run(partial(self.method.generate, self.network, request))
        self.ranks.watchdog.progress()
        return [generation.text for generation in generations]

    def micro_batches(self, examples: Sequence[Tokens], step: int) -> list[MicroBatch]:
        return micro_batches(
            examples,
            self.method.cost,
            seed=self.train.seed,
            step=step,
            rank=self.ranks.rank,
            ranks=self.ranks.size,
            budget=self.train.micro_batch_tokens,
        )

    def state(self) -> tuple[Snapshot, dict[str, Tensor]]:
        """What a checkpoint holds: this rank's shards, then the method's state and the trained token ids."""
        extras = {METHOD_STATE + name: tensor for name, tensor in self.method.state().items()}
        return self.engine.snapshot(), extras | {KEPT_IDS: self.network.vocabulary.kept}

    def _prepared_batches(self, examples: Sequence[Tokens], step: int) -> list[MicroBatch]:
        batches = self.micro_batches(examples, step)
        self.method.prepare_batches(batches, self.ranks.device)
        return batches

    def _losses(self, batch: MicroBatch, terms: dict[str, Term]) -> dict[str, Tensor]:
        sums = self.engine.run(partial(self.method.loss, self.network, batch))
        self.ranks.watchdog.progress()
        shares = {
            name: sums[name] * (0.0 if batch.filler else 1 / term.divisor) for name, term in terms.items()
        }
        total = torch.stack([terms[name].weight * share for name, share in shares.items()]).sum()
        return {"loss": total, **{f"{name}_loss": share for name, share in shares.items() if len(terms) > 1}}

    def _seed_dropout(self, step: int, micro_batch: int) -> None:
        key = f"{self.train.seed} {step} {self.ranks.rank} {micro_batch}"
        torch.manual_seed(xxhash.xxh32_intdigest(key.encode()))

    def _set_training(self, training: bool) -> None:
        if self.network.training != training:
            self.network.train(training)


def _total(shares: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([share[name] for share in shares]).sum() for name in shares[0]}
