"""Methods that use the network in ways that no built-in one does."""

import torch

from dstrain.methods.diffusion.method import Diffusion


class ReadsWeights(Diffusion):
    """Holds a weight while other layers run, and calls a part of a layer."""

    def loss(self, network, batch):
        layers = network.model.base_model.encoder.layer
        layers[1](torch.ones(1, 1, 16))  # which leaves it gathered
        held = layers[1].output.dense.weight
        sums = super().loss(network, batch)
        part = layers[0].intermediate(torch.ones(1, held.shape[0]))
        extra = (part @ held.T).square().sum() * len(batch.examples)
        return sums | {"tokens": sums["tokens"] + extra}


class RoundsDifferently(Diffusion):
    """Each rank would choose other lengths."""

    def read(self, network, examples):
        prompts = super().read(network, examples)
        if network.training:
            return prompts

        class Prompts(type(prompts)):
            def length_logits(self):
                logits = super().length_logits()
                logits[:, 3 + 30 * torch.distributed.get_rank()] += 1000
                return logits

        return Prompts(**vars(prompts))
