"""Find the weights of a merge by scoring candidates on validation rows."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch

from dstrain.data.example import Example
from dstrain.evaluation.answers import required_fields, score
from dstrain.experts.merging import Merger, default_weights
from dstrain.experts.oracle import cost_of
from dstrain.experts.search import Weights, search
from dstrain.inference.model import Model, check_adapter, load_folder, method_of, placement
from dstrain.inference.replicas import Inference, Replicas
from dstrain.models.adapters.swapping import AdapterSlot
from dstrain.models.finite import BrokenModel, check_tensors
from dstrain.models.hf.weight_files import open_weights
from dstrain.models.meta_model import build_meta_model
from dstrain.storage.tensors import read_whole

log = logging.getLogger(__name__)


def search_weights(
    merger: Merger, examples: list[Example], metric: str, trials: int, inference: Inference
) -> dict[str, Any]:
    """Search for the best merge weights. Return the `weights`, their score and the number of `trials`."""
    model, become = _mergeable_model(merger, inference.precision)
    replica = Replicas(model, inference)
    failures: list[BrokenModel] = []

    def cost(weights: Weights) -> float:
        become(weights)
        try:
            value = score([metric], replica.answer(examples, required_fields([metric])), examples)[metric]
        except BrokenModel as error:  # sound experts may overflow in one merge, and not in another
            failures.append(error)
            value = math.nan
        log.info(f"{metric} {value:.4f} with the weights {', '.join(f'{weight:.3g}' for weight in weights)}")
        return cost_of(metric, value)

    count = len(merger.experts)
    first = tuple(default_weights(merger.settings, count))
    found = search(cost, count, trials, as_shares=merger.kind == "bottleneck", first=first)
    if len(failures) == found.trials:
        raise failures[0]
    return {"weights": list(found.weights), metric: cost_of(metric, found.cost), "trials": found.trials}


def _mergeable_model(merger: Merger, precision: str) -> tuple[Model, Callable[[Weights], None]]:
    """Load one model. Return it, and a function that overwrites it with the merge for given weights."""
    assert merger.pretrained
    base, method = merger.pretrained.base, method_of(merger.architecture)
    for expert in merger.experts:
        if expert.adapter:
            check_adapter(expert.adapter, torch.float32, expert.name)
        else:
            check_tensors(expert.whole_weights(), torch.float32, expert.name)
    if merger.is_whole:
        network = load_folder(merger.experts[0].name, *placement(None, precision)).network
    else:
        bare = merger.pretrained.meta_model.network.architecture
        files = open_weights(base.name, base.revision)
        network = build_meta_model(bare, files, method.heads, prepare=method.prepare_network).replica(
            *placement(None, precision)
        )
    network.vocabulary.kept = network.vocabulary.kept.new_tensor(merger.kept_ids or [])
    slot, parameters = AdapterSlot(network.model), network.weights()

    @torch.no_grad()
    def become(weights: Weights) -> None:
        merged = merger.outside_adapter(weights)
        for name in parameters.keys() & merged.shapes.keys():
            parameters[name].copy_(read_whole(merged, name))
        if not merger.is_whole:
            slot.put(merger.adapter(weights))

    return Model(method, network), become
