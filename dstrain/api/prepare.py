"""Do the parts of a job that need a network or only a CPU, before the job starts."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from dstrain.config.loading import ConfigSource, load_config
from dstrain.data.cache.store import cache_folder
from dstrain.training.spec import RunSpec, build_run_spec


@dataclass(frozen=True)
class Prepared:
    """The tokenised data and the model files that a job will use."""

    spec: RunSpec
    """The run's method, schedule and tokenised corpora (`spec.train` and `spec.valid`)."""
    cache: Path
    """The token cache's folder."""
    model: Path
    """The local folder with the model's files."""


def prepare(config: ConfigSource, overrides: Iterable[str] = ()) -> Prepared:
    """Fill the token cache, fetch the model, and check that it has the tensors that training needs.

    A job with the same config then starts at once, and needs no network.

    Args:
        config: A YAML file, a bundled recipe's name, or a dict of the same settings.
        overrides: Settings to change, each as `"section.key=value"` with a YAML value.

    Returns:
        A `Prepared`, with the corpora and the folders.

    Example:
        >>> from dstrain.api.prepare import prepare
        >>> prepare("my.yaml").spec.train.summary
        '16 examples'
    """
    spec = build_run_spec(load_config(config, overrides))
    spec.meta_model()
    return Prepared(spec, cache_folder(spec.config.data.cache_dir), spec.method.architecture.folder)
