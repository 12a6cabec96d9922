"""Do ahead of a job all that needs a network or only a CPU."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from dstrain.config.loading import ConfigSource, load_config
from dstrain.data.cache.store import cache_folder
from dstrain.training.spec import RunSpec, build_run_spec


@dataclass(frozen=True)
class Prepared:
    spec: RunSpec
    cache: Path
    model: Path


def prepare(config: ConfigSource, overrides: Iterable[str] = ()) -> Prepared:
    """Fill the token cache, fetch the model, and check that its tensors are the ones that training needs."""
    spec = build_run_spec(load_config(config, overrides))
    spec.meta_model()
    return Prepared(spec, cache_folder(spec.config.data.cache_dir), spec.method.architecture.folder)
