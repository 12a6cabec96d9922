"""Bilevel, with what its first outer step saw and did saved beside the run's folder."""

import torch

from dstrain.engine import twin as twin_module
from dstrain.methods.bilevel.method import Bilevel
from dstrain.methods.bilevel.settings import BilevelSettings


class Watched(Bilevel):
    class Settings(BilevelSettings):
        notes: str = ""

    def start(self, stage):
        super().start(stage)
        self.stage = stage

    def before_step(self, examples, step):
        twin, seen = self.stage.twin, {"most_gathered": 0}
        curvature, gather = twin.curvature, twin_module._Weight.gather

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
            units = {id(twin.unit_of[alive]) for alive in twin.gathered.values()}
            seen["most_gathered"] = max(seen["most_gathered"], len(units))
            self.weights[weight.start, weight.share] = weight
            return whole

        self.weights, twin.curvature, twin_module._Weight.gather = {}, first_product, counting
        before = [part.clone() for part in self.engine_state()]
        try:
            metrics = super().before_step(examples, step)
        finally:
            twin.curvature, twin_module._Weight.gather = curvature, gather
        seen["untouched"] = all(map(torch.equal, before, self.engine_state()))
        seen["phi"] = self.stage.ranks.gather(self.instruction.state_dict())
        if self.stage.ranks.is_main:
            torch.save(seen, self.settings.notes)
        return metrics

    def whole(self, vector):
        """Every rank's shards, as one tensor for each trained weight."""
        shards = self.stage.ranks.gather(vector)
        return [
            torch.cat([shard[start : start + share] for shard in shards])[: weight.shape.numel()]
            for (start, share), weight in sorted(self.weights.items())
            if share
        ]

    def engine_state(self):
        zero = self.stage.micro_batches.__self__.engine.deepspeed.optimizer
        moments = [tensor for state in zero.optimizer.state.values() for tensor in state.values()]
        weights = [*zero.fp16_partitioned_groups_flat, *zero.fp32_partitioned_groups_flat]
        return [*weights, zero.grad_partitions_flat_buffer, *moments]
