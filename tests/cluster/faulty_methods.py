"""Methods with the fault that `faults.plan` has put in the environment."""

import os

import torch.distributed as dist

from dstrain.methods.diffusion.method import Diffusion
from dstrain.methods.sft.method import Sft
from dstrain.training import trainer
from tests.cluster import faults

METHOD = f"method.name={__name__}:Eventful"


class Eventful(Diffusion):
    def heads(self):
        if '"loading"' in os.environ.get("TEST_FAULT", ""):
            trainer.START_UP_MINUTES = 0
            faults.reach("loading", int(os.environ["RANK"]))
        return super().heads()

    def loss(self, network, batch):
        faults.reach(batch.step, dist.get_rank())
        return super().loss(network, batch)

    def generate(self, network, request):
        faults.reach(f"row {request.keys[0]}", dist.get_rank() if dist.is_initialized() else 0)
        return super().generate(network, request)


class EventfulSft(Sft):
    def before_step(self, examples, step):
        faults.reach(step, dist.get_rank())
        return {}
