"""Methods as a user of this release wrote them. Like the files beside it, this one never changes."""

import numpy as np
import torch
from torch import nn

from dstrain.cluster.ranks import Ranks
from dstrain.config.base import Settings
from dstrain.data.order import Order
from dstrain.engine.twin import Twin
from dstrain.methods.base import Stage, Term
from dstrain.methods.bilevel.method import Bilevel
from dstrain.methods.diffusion.method import Diffusion
from dstrain.methods.sft.method import Sft
from dstrain.methods.sft.settings import SftSettings
from dstrain.models.architecture import Architecture
from dstrain.models.attention import attend
from dstrain.models.packing import Packing, to_device


class Watching(Settings):
    every: int = 2


class GradientNorm(Sft):
    """Early tokens count twice, and the twin gives the norm of a step's gradient before it is taken."""

    class Settings(SftSettings):
        watch: Watching = Watching()

    def token_weights(self, example):
        return super().token_weights(example) + (example.answer & (np.cumsum(example.answer) <= 2))

    @property
    def needs_twin(self):
        return not super().needs_twin

    def start(self, stage):
        assert isinstance(stage, Stage) and isinstance(stage.twin, Twin) and isinstance(stage.ranks, Ranks)
        self.stage = stage

    def before_step(self, examples, step):
        if step % self.settings.watch.every:
            return {}
        twin, divisor = self.stage.twin, self.terms(examples)["tokens"].divisor
        batches = self.stage.micro_batches(examples, step)
        losses = [
            lambda b=b: self.loss(twin.network, b)["tokens"] * (not b.filler) / divisor for b in batches
        ]
        gradient, _ = twin.gradient(losses)
        return {"twin_norm": self.stage.ranks.sum([gradient.square().sum()])[0] ** 0.5}


class LeftToRight(Diffusion):
    """Adds a head of its own, which reads a second pass through the encoder with causal attention."""

    def heads(self):
        assert isinstance(self.architecture, Architecture)
        return {**super().heads(), "probe": nn.Linear(self.architecture.config.hidden_size, 1)}

    def terms(self, examples):
        return {**super().terms(examples), "probe": Term(sum(map(len, examples)), 0.5)}

    def loss(self, network, batch):
        def causally(layer, query, key, value, packing, *, scale, dropout, causal, window, softcap):
            return attend(query, key, value, packing, scale=scale, causal=True, window=3)

        packing = Packing([len(example) for example in batch.examples], network.device)
        ids = to_device(np.concatenate([example.ids for example in batch.examples]), network.device)
        states = network.encode(ids.to(torch.int64), packing, causally)
        return {**super().loss(network, batch), "probe": network.heads["probe"](states).square().sum()}


class ByKeyword(Bilevel):
    """Calls its parent with the release's keywords."""

    def start(self, stage):
        assert self.needs_twin and Order(self.corpus, stage.seed, 2, None).steps_per_epoch
        super().start(
            stage=Stage(twin=stage.twin, ranks=stage.ranks, seed=7, micro_batches=stage.micro_batches)
        )

    def loss(self, network, batch):
        with torch.no_grad():
            dials = self.instruction(batch.examples)
        self.instruction.fill(network=network, examples=batch.examples, dials=dials)
        return super().loss(network, batch)
