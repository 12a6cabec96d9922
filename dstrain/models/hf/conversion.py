"""Apply transformers' weight conversions, which rename, stack, fuse and split, a slice at a time.

The files on the Hub hold a mixture's experts one by one, for instance, and its class holds them stacked.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from dstrain.errors import UserError, first_line
from dstrain.storage.lazy import LazySource, lazy_tensor
from dstrain.storage.tensors import Overlay, Renamed, TensorSource


class Converted(NamedTuple):
    """The tensors of some files as a model's class holds them."""

    weights: TensorSource
    """Under the model's names. A tensor that the model has no place for keeps its name in the files."""
    applied: list[str]
    """Names the conversions that the files needed, for `to_stored_layout`."""


def to_model_layout(model: Any, files: TensorSource, model_name: str) -> Converted:
    """Convert `files` for the transformers `model`, as `from_pretrained` does, without reading them."""
    table, wanted = get_model_conversion_mapping(model), model.state_dict()
    renamings = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
    names: dict[str, str] = {}
    groups: dict[str, Any] = {}
    for key in sorted(files.shapes, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted:
            names.setdefault(key, key)
        elif pattern is None:
            names[name] = key
        else:
            if name not in groups:
                groups[name] = copy.deepcopy(by_pattern[pattern])
            groups[name].add_tensor(name, key, pattern, lazy_tensor(files, key))
    tensors: dict[str, Any] = {}
    for name, group in groups.items():
        try:
            tensors |= group.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise UserError(
                f"The weights of {model_name} do not fit its config.json: the tensors that make up {name} "
                f"cannot be joined ({first_line(error)}). Download or copy the model again."
            ) from None
    joined = LazySource({name: one[0] if isinstance(one, list) else one for name, one in tensors.items()})
    applied = [_name_of(entry) for entry in table if entry.was_used()]
    return Converted(Overlay(joined, Renamed(files, names)), applied)


def to_stored_layout(
    model: Any, tensors: Mapping[str, Tensor], applied: Collection[str] | None
) -> LazySource:
    """Undo the conversions of a model's lazy `tensors`, as `save_pretrained` does, without reading them.

    `applied` comes from `to_model_layout`, and gives the layout of those files. None gives the Hub's.
    """
    table = get_model_conversion_mapping(model, add_legacy=False)
    if applied is None:
        table = [entry for entry in table if not isinstance(entry, loading.PrefixChange)]
    else:
        table = [entry for entry in table if _name_of(entry) in applied]
    weights = LazySource(tensors)
    if not table:
        return weights
    model = copy.copy(model)
    model._weight_conversions = table
    stored = LazySource(loading.revert_weight_conversion(model, dict(tensors)))
    # A few tables do not undo themselves. transformers also loads a model under its own names.
    loaded = to_model_layout(model, stored, type(model).__name__).weights
    return stored if loaded.shapes == weights.shapes else weights


def _name_of(conversion: Any) -> str:
    return " ".join([conversion.scope_prefix or "", *conversion.source_patterns]).strip()
