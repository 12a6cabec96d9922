"""Methods of a user's own, which let tests see and disturb a run from inside."""

import math

import torch

from dstrain.methods.diffusion.method import Diffusion
from dstrain.methods.diffusion.settings import DiffusionSettings


class Counting(Diffusion):
    """Has state: its loss grows with every micro-batch that it has seen."""

    seen = 0

    def loss(self, network, batch):
        self.seen += 1
        return {name: loss * (1 + self.seen) for name, loss in super().loss(network, batch).items()}

    def state(self):
        return {"seen": torch.tensor(self.seen)}

    def load_state(self, state):
        self.seen = int(state["seen"])


class Diverging(Diffusion):
    """The loss is infinite at some steps, on the rank that has the first example. Its gradient is not."""

    class Settings(DiffusionSettings):
        bad_steps: tuple[int, ...] = ()

    def loss(self, network, batch):
        losses = super().loss(network, batch)
        is_bad = batch.step in self.settings.bad_steps and 0 in batch.slots
        return {**losses, "tokens": losses["tokens"] + (math.inf if is_bad else 0)}


class Scripted(Diffusion):
    """Logs the given values as `reward`, one a step, and nothing for a null. It draws as it decodes."""

    class Settings(DiffusionSettings):
        rewards: tuple[str | None, ...] = ()

    def before_step(self, examples, step):
        reward = self.settings.rewards[step - 1]
        return {"draw": torch.rand(()).item()} | ({} if reward is None else {"reward": float(reward)})

    def score(self, network, request):
        torch.rand(())
        return super().score(network, request)


class BrokenForOneRow(Diffusion):
    """The likelihood of the second row is not finite."""

    def score(self, network, request):
        scores = zip(request.keys, super().score(network, request), strict=True)
        return [(math.nan if key == 1 else total, count) for key, (total, count) in scores]
