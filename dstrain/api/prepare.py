"""Do the parts of a job that need a network or only a CPU, before the job starts."""

from dataclasses import dataclass
from pathlib import Path

from dstrain.config.arguments import checked
from dstrain.config.loading import ConfigSource, Overrides
from dstrain.data.cache.store import cache_folder
from dstrain.distributed.console import without_messages
from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from dstrain.preflight.inputs import open_config
from dstrain.preflight.preparation import prepared_spec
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


@checked
def prepare(config: ConfigSource, overrides: Overrides = (), *, ranks: int | None = None) -> Prepared:
    """Fill the token cache, fetch the model, and check that it has the tensors that training needs.

    A job with the same config then starts at once, and needs no network. The cache's checksums are checked,
    and what is damaged is made again. If this is killed, it goes on from where it was.

    Args:
        config: A YAML file, a bundled recipe's name, or a dict of the same settings.
        overrides: Settings to change, each as `"section.key=value"` with a YAML value, or a dict such as
            `{"data.train": rows}`.
        ranks: The number of ranks that share the tokenising: local ones, or all that a launcher has started.
            By default this process does it, with its workers.

    Returns:
        A `Prepared`, with the corpora and the folders.

    Example:
        >>> from dstrain.api.prepare import prepare
        >>> prepare("my.yaml").spec.train.summary
        '16 examples'
    """
    with open_config(config, overrides, keep=True, on_ranks=ranks is not None) as loaded:
        if ranks is None:
            spec = prepared_spec(loaded)
        else:
            arguments = {"config": loaded.anchored().model_dump(mode="json")}
            run_job(Job("dstrain.preflight.preparation:prepare_on_rank", arguments), ranks)
            with without_messages():  # the ranks have given them
                spec = build_run_spec(loaded)
    return Prepared(spec, cache_folder(spec.config.data.cache_dir), spec.method.architecture.folder)
