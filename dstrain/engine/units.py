"""Group a network's weights into units, each of which is all-gathered in one collective.

A unit is an entry of a `ModuleList` or `ModuleDict`, such as a layer or a method's head, or the weights that
any other module holds directly. An embedding table inside a layer is a unit of its own.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn


def gather_units(network: nn.Module) -> dict[nn.Module, list[Any]]:
    """Map each module that has a unit to the unit's weights. A tied weight appears under each owner."""
    return {module: weights for module, weights in _units(network) if weights}


def disjoint_units(network: nn.Module) -> Iterator[list[Any]]:
    """Yield the weights of each of `gather_units`, with a tied weight in its first unit only."""
    seen: set[int] = set()
    for weights in gather_units(network).values():
        yield [weight for weight in weights if id(weight) not in seen]
        seen.update(map(id, weights))


def _units(module: nn.Module, is_listed: bool = False) -> Iterator[tuple[nn.Module, list[Any]]]:
    """Yield the units in `module`. `is_listed` says that it is an entry of a `ModuleList` or `ModuleDict`."""
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if is_list or not is_listed:
        yield module, list(module.parameters(recurse=False))
        for child in module.children():
            yield from _units(child, is_list)
        return
    # An embedding may be read outside its layer: T5's first layer holds every layer's position bias.
    tables = [inner for inner in module.modules() if isinstance(inner, nn.Embedding) and inner is not module]
    apart = {id(table.weight) for table in tables}
    yield module, [weight for weight in module.parameters() if id(weight) not in apart]
    yield from ((table, [table.weight]) for table in tables)
