"""The checks of `dstrain submit`, which fail now on what would fail after days in the queue.

Making them also fills the token cache and the model cache.
"""

import logging

from dstrain.config.schema import Config, ModelConfig
from dstrain.engine.ds_config import read_ds_config
from dstrain.errors import UserError
from dstrain.experts.embedder import Embedder
from dstrain.experts.specs import ExpertSpecs
from dstrain.planning.duration import Rates
from dstrain.planning.job import Cluster, PlannedJob
from dstrain.planning.result import plan_of
from dstrain.planning.text import verdict
from dstrain.planning.workload import sampled_workload
from dstrain.runs.base_model import base_files
from dstrain.scheduler.site import Site
from dstrain.training.checks import check_output, checked_run, for_expert
from dstrain.training.spec import RunSpec, build_run_spec

log = logging.getLogger(__name__)


def check_run(config: Config, site: Site, accept_changes: bool, fetch: bool) -> int:
    """Check a run's DeepSpeed config, data, memory and weights. Returns the host bytes that a node needs.

    Args:
        config: The run's config.
        site: The nodes and memory that the job asks for.
        accept_changes: Skip the check that the config and data match the run's last checkpoint.
        fetch: Download and check the weights. Without it, the last checkpoint is not compared either.
    """
    precision = _checked_precision(config, site)
    spec = build_run_spec(config)
    log.info(f"Data: {spec.train.summary}")
    host_bytes = _check_memory(spec, site)  # before the weights are downloaded
    run = checked_run(config, precision, spec, open_files=base_files if fetch else _no_files)
    if fetch:
        check_output(run, accept_changes)
    return host_bytes


def check_library(config: Config, site: Site, accept_changes: bool, fetch: bool) -> tuple[list[str], int]:
    """Check an `experts train` job as `check_run` does a run. With `fetch`, also create the library.

    Returns the names of the experts still to make, and the host bytes that a node needs.
    """
    precision = _checked_precision(config, site)
    specs = ExpertSpecs(config)
    whole, library = specs.whole, specs.library
    names = specs.pending(accept_changes, fetch=fetch)
    log.info(f"Data: {whole.train.summary}. {len(names)} of {len(specs.names)} experts to train.")
    host_bytes = _check_memory(whole, site)
    if fetch and names:
        run = checked_run(config, precision, whole)
        Embedder.of(library, specs.settings.embedder).join(library, specs.base(), config.model.name)
        for name in () if accept_changes else names:
            check_output(for_expert(run, specs.spec(name)), accept_changes)
    return names, host_bytes


def _checked_precision(config: Config, site: Site) -> str:
    """Return the job's precision, and refuse its DeepSpeed config before any data is tokenised."""
    precision = Cluster.of(site).precision(config.train.precision)
    read_ds_config(config.deepspeed, config.train, precision)
    return precision


def _no_files(model: ModelConfig) -> None:
    return None


def _check_memory(spec: RunSpec, site: Site) -> int:
    """Return a node's host bytes. A job that does not fit is refused only if `gpu_memory` was stated."""
    cluster = Cluster.of(site)
    job = PlannedJob.of(sampled_workload(spec, cluster.ranks), cluster)
    plan = plan_of(job, spec.config.model.name, Rates.assumed(cluster))
    if plan.fits:
        log.info(verdict(plan))
    elif site.gpu_memory:
        raise UserError(f"{verdict(plan)}\nTo queue it as it is, pass --no-check.")
    else:
        log.warning(f"{verdict(plan)}\nThat memory is assumed. State yours with --gpu-memory.")
    return plan.host_bytes_per_node
