"""Fail now on what would fail after days in the queue. This also fills the token and model caches."""

import logging
from contextlib import suppress
from pathlib import Path

from dstrain.cluster.site import Site
from dstrain.config.schema import Config
from dstrain.engine.ds_config import read_ds_config
from dstrain.engine.manifest import Damage, read_manifest
from dstrain.errors import UserError
from dstrain.experts.curriculum import Curriculum
from dstrain.experts.embedder import Embedder
from dstrain.planning.duration import Rates
from dstrain.planning.job import Cluster, Job
from dstrain.planning.page import verdict
from dstrain.planning.verdict import plan_of
from dstrain.planning.workload import sampled_workload
from dstrain.training.record import RunRecord, refuse_changes
from dstrain.training.run_folder import RunFolder
from dstrain.training.setup import Course, base_blueprint, base_files, plan_course

log = logging.getLogger(__name__)


def check_run(config: Config, site: Site, accept_changes: bool, fetch: bool) -> int:
    """Returns the host memory that a node needs. Without `fetch`, no weights are downloaded."""
    _check_ds_config(config, site)
    course = plan_course(config)
    log.info(f"Data: {course.train.summary}")
    host_bytes = _check_memory(course, site)
    if fetch:
        files = base_files(config.model)
        base_blueprint(config, course.method, files)
        if not accept_changes:
            _check_continuation(course, files.fingerprint if files else None)
    return host_bytes


def check_library(config: Config, site: Site, accept_changes: bool, fetch: bool) -> tuple[list[str], int]:
    """Returns the experts that the library lacks, and the host memory that a node needs."""
    _check_ds_config(config, site)
    curriculum = Curriculum(config)
    whole, library = curriculum.whole, curriculum.library
    names = [name for name in curriculum.names if not library.has(name)]
    log.info(f"Data: {whole.train.summary}. {len(names)} of {len(curriculum.names)} experts to train.")
    host_bytes = _check_memory(whole, site)
    if fetch and names:
        base_blueprint(config, whole.method, base_files(config.model))
        base = curriculum.base()
        Embedder.of(library, curriculum.settings.embedder).join(library, base, config.model.name)
        for name in () if accept_changes else names:
            _check_continuation(curriculum.course(name), base.fingerprint)
    return names, host_bytes


def _check_ds_config(config: Config, site: Site) -> None:
    read_ds_config(config.deepspeed, config.train, Cluster.of(site).precision(config.train.precision))


def _check_memory(course: Course, site: Site) -> int:
    """Where the GPUs' memory is only assumed, a job that seems too large still goes."""
    cluster = Cluster.of(site)
    job = Job.of(sampled_workload(course, cluster.ranks), cluster)
    plan = plan_of(job, course.config.model.name, Rates.assumed(cluster))
    if plan.fits:
        log.info(verdict(plan))
    elif site.gpu_memory:
        raise UserError(f"{verdict(plan)}\nTo queue it as it is, pass --no-check.")
    else:
        log.warning(f"{verdict(plan)}\nThat memory is assumed. State yours with --gpu-memory.")
    return plan.host_bytes_per_node


def _check_continuation(course: Course, base: str | None) -> None:
    folder = RunFolder(Path(course.config.output))
    for step in folder.checkpoint_steps()[-1:]:
        with suppress(Damage):  # the job deals with that
            saved = RunRecord.model_validate(read_manifest(folder.checkpoint(step)).run)
            if changes := RunRecord.of(course, saved.precision, base, saved.needs_base).changes_since(saved):
                raise refuse_changes(changes, course.config.output)
