"""The checks of `dstrain submit`, which fail now on what would fail after days in the queue.

Making them also fills the token cache and the model cache.
"""

import logging
from contextlib import suppress
from pathlib import Path

from dstrain.checkpoint.manifest import Damage, read_manifest
from dstrain.config.schema import Config
from dstrain.engine.ds_config import read_ds_config
from dstrain.errors import UserError
from dstrain.experts.embedder import Embedder
from dstrain.experts.specs import ExpertSpecs
from dstrain.planning.duration import Rates
from dstrain.planning.job import Cluster, PlannedJob
from dstrain.planning.result import plan_of
from dstrain.planning.text import verdict
from dstrain.planning.workload import sampled_workload
from dstrain.runs.base_model import base_files, base_meta_model
from dstrain.runs.folder import RunFolder
from dstrain.runs.record import RunRecord, changes_error
from dstrain.scheduler.site import Site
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
    _check_ds_config(config, site)
    spec = build_run_spec(config)
    log.info(f"Data: {spec.train.summary}")
    host_bytes = _check_memory(spec, site)
    if fetch:
        files = base_files(config.model)
        base_meta_model(config, spec.method, files)
        if not accept_changes:
            _check_continuation(spec, files.fingerprint if files else None)
    return host_bytes


def check_library(config: Config, site: Site, accept_changes: bool, fetch: bool) -> tuple[list[str], int]:
    """Check an `experts train` job as `check_run` does a run. With `fetch`, also create the library.

    Returns the names of the experts still to make, and the host bytes that a node needs.
    """
    _check_ds_config(config, site)
    specs = ExpertSpecs(config)
    whole, library = specs.whole, specs.library
    names = specs.pending(accept_changes, fetch=fetch)
    log.info(f"Data: {whole.train.summary}. {len(names)} of {len(specs.names)} experts to train.")
    host_bytes = _check_memory(whole, site)
    if fetch and names:
        whole.meta_model()
        base = specs.base()
        Embedder.of(library, specs.settings.embedder).join(library, base, config.model.name)
        for name in () if accept_changes else names:
            _check_continuation(specs.spec(name), base.fingerprint)
    return names, host_bytes


def _check_ds_config(config: Config, site: Site) -> None:
    read_ds_config(config.deepspeed, config.train, Cluster.of(site).precision(config.train.precision))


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


def _check_continuation(spec: RunSpec, base: str | None) -> None:
    folder = RunFolder(Path(spec.config.output))
    for step in folder.checkpoint_steps()[-1:]:
        with suppress(Damage):  # the job itself recovers from a damaged checkpoint
            saved = RunRecord.model_validate(read_manifest(folder.checkpoint(step)).run)
            if changes := spec.record(saved.precision, base, saved.needs_base).changes_since(saved):
                raise changes_error(changes, spec.config.output)
