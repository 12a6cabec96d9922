"""Bilevel, with what its first outer step saw and did saved beside the run's folder."""

import torch

from dstrain.engine import hvp as hvp_module
from dstrain.methods.bilevel.method import Bilevel
from dstrain.methods.bilevel.settings import BilevelSettings


class Watched(Bilevel):
    class Settings(BilevelSettings):
        notes: str = ""

    def start(self, context):
        super().start(context)
        self.context = context

    def before_step(self, examples, step):
        hvp, seen = self.context.hvp, {"most_gathered": 0}
        curvature, gather = hvp.curvature, hvp_module._Weight.gather

        def first_product(losses, other):
            multiply = curvature(losses, other)

            def spy(direction, product):
                mixed = multiply(direction, product)
                seen.setdefault("v", self.whole(direction))
                seen.setdefault("Hv", None if product is None else self.whole(product))
                return mixed

            return spy

        def counting(weight):
            whole = gather(weight)
            units = {id(hvp.unit_of[alive]) for alive in hvp.gathered.values()}
            seen["most_gathered"] = max(seen["most_gathered"], len(units))
            self.weights[weight.start, weight.share] = weight
            return whole

        self.weights, hvp.curvature, hvp_module._Weight.gather = {}, first_product, counting
        before = [part.clone() for part in self.engine_state()]
        try:
            metrics = super().before_step(examples, step)
        finally:
            hvp.curvature, hvp_module._Weight.gather = curvature, gather
        seen["untouched"] = all(map(torch.equal, before, self.engine_state()))
        seen["phi"] = self.context.ranks.gather(self.instruction.state_dict())
        if self.context.ranks.is_main:
            torch.save(seen, self.settings.notes)
        return metrics

    def whole(self, vector):
        """Every rank's shards, as one tensor for each trained weight."""
        shards = self.context.ranks.gather(vector)
        return [
            torch.cat([shard[start : start + share] for shard in shards])[: weight.shape.numel()]
            for (start, share), weight in sorted(self.weights.items())
            if share
        ]

    def engine_state(self):
        zero = self.context.micro_batches.__self__.engine.deepspeed.optimizer
        moments = [tensor for state in zero.optimizer.state.values() for tensor in state.values()]
        weights = [*zero.fp16_partitioned_groups_flat, *zero.fp32_partitioned_groups_flat]
        return [*weights, zero.grad_partitions_flat_buffer, *moments]
