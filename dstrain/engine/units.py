"""Which weights are gathered together: those of a layer, of a method's head, or of any other one module."""

from collections.abc import Iterator
from typing import Any

from torch import nn


def gather_units(network: nn.Module) -> dict[nn.Module, list[Any]]:
    """The modules that take their weights in one piece, and those weights. A tied one is listed twice."""
    return {module: weights for module, weights in _units(network) if weights}


def unit_of_each_weight(network: nn.Module) -> dict[int, list[Any]]:
    """From a weight's `id` to the weights that are gathered with it. A tied one is in its first unit."""
    unit_of: dict[int, list[Any]] = {}
    for weights in gather_units(network).values():
        unit = [weight for weight in weights if id(weight) not in unit_of]
        unit_of |= dict.fromkeys(map(id, unit), unit)
    return unit_of


def _units(module: nn.Module, is_listed: bool = False) -> Iterator[tuple[nn.Module, list[Any]]]:
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if is_list or not is_listed:
        yield module, list(module.parameters(recurse=False))
        for child in module.children():
            yield from _units(child, is_list)
        return
    # A table is read apart from its layer: T5's first holds the position bias of them all.
    tables = [inner for inner in module.modules() if isinstance(inner, nn.Embedding) and inner is not module]
    apart = {id(table.weight) for table in tables}
    yield module, [weight for weight in module.parameters() if id(weight) not in apart]
    yield from ((table, [table.weight]) for table in tables)
