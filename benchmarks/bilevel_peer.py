"""For bilevel_cost.py: a method that takes each outer step on a whole T5 too, and logs the memory of both."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
import transformers

from dstrain.data.order import ExampleOrder
from dstrain.methods.base import MethodContext
from dstrain.methods.bilevel.method import Bilevel


class BothWays(Bilevel):
    def start(self, context: MethodContext) -> None:
        super().start(context)
        self.context = context

    def before_step(self, examples: Sequence[Any], step: int) -> dict[str, Any]:
        whole, whole_peak = self.measured(lambda: self.on_the_whole_model(examples, step))
        sharded, sharded_peak = self.measured(lambda: super(BothWays, self).before_step(examples, step))
        return sharded | whole | {"sharded_gib": sharded_peak, "whole_gib": whole_peak}

    def measured(self, work: Callable[[], dict]) -> tuple[dict, float]:
        """With the most tensor memory that it added at any moment, on the rank where that is highest."""
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            result = work()
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
        return result, round(max(self.context.ranks.gather(peak)) / 2**30, 2)

    def on_the_whole_model(self, examples: Sequence[Any], step: int) -> dict[str, float]:
        """One Neumann step by plain double backward, which frees each vector as soon as it can."""
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            self.architecture.name, attn_implementation="eager", dtype=self.context.hvp.dtype
        ).eval()
        theta = list(model.parameters())
        for weight in theta:
            weight.data = weight.data.clone()  # as a gather would: a mapped file is not counted
        meta_test, prefixes = self.corpus.meta_test, self.instruction.prefixes
        order = ExampleOrder(meta_test, self.context.seed, self.settings.outer_batch_size, None)
        outer = [meta_test[index] for index in order.examples(step)]

        v = summed(torch.autograd.grad(self.share_of_loss(model, outer, step), theta))
        g = torch.autograd.grad(self.share_of_loss(model, examples, step), theta, create_graph=True)
        products = summed(torch.autograd.grad(g, theta, v, retain_graph=True))
        for part, product in zip(v, products, strict=True):
            part.mul_(2).sub_(product, alpha=self.settings.neumann_gamma)
        del products
        [hypergradient] = summed(torch.autograd.grad(g, prefixes, v))
        return {
            "whole_hypergrad_norm": float(hypergradient.norm()),
            "weights_gib": round(sum(weight.nbytes for weight in theta) / 2**30, 2),
        }

    def share_of_loss(self, model: Any, examples: Sequence[Any], step: int) -> torch.Tensor:
        total = 0
        for example in (e for batch in self.context.micro_batches(examples, step) for e in batch.examples):
            ids, answer = torch.tensor(example.ids).long(), torch.tensor(example.answer)
            embeddings = model.get_input_embeddings()(ids[~answer])
            if places := getattr(example, "prefix", None):
                prefix = self.instruction.prefixes[example.task].to(embeddings.dtype)
                embeddings = torch.cat([embeddings[: places.start], prefix, embeddings[places.stop :]])
            total += model(inputs_embeds=embeddings[None], labels=ids[answer][None]).loss * answer.sum()
        return total / sum(example.answer.sum() for example in examples)


def summed(parts: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    for part in parts:
        dist.all_reduce(part)
    return parts
