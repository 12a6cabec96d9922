"""The work of `dstrain prepare`: all that takes a pass over the data, and fetching the model."""

import logging
from typing import Any

from dstrain.config.schema import Config
from dstrain.data.cache.arrays import Damaged
from dstrain.distributed.ranks import Ranks
from dstrain.scheduler.preemption import requeueing
from dstrain.training.spec import RunSpec, build_run_spec

log = logging.getLogger(__name__)


def prepare_on_rank(ranks: Ranks, config: dict[str, Any]) -> None:
    """Prepare as one rank of a job. At a Slurm job's time limit, the job ends and is requeued."""
    with requeueing(ranks):
        spec, damage = prepared_spec(Config.parse(config), verifies=False), ""
        try:
            if ranks.is_main:
                _verify(spec)
        except Damaged as error:
            damage = str(error)
        if any(ranks.post_to_all(damage)):  # all the ranks share the repair
            prepared_spec(spec.config, verifies=ranks.is_main)
        ranks.barrier()


def prepared_spec(config: Config, verifies: bool = True) -> RunSpec:
    """Build a run's spec, with the token cache complete and the model's files at hand.

    With `verifies`, all of the cache that the run uses is read, and what is damaged is made again.
    """
    found = set()
    while True:
        try:
            spec = build_run_spec(config)
            if verifies:
                _verify(spec)
            for corpus in filter(None, (spec.train, spec.valid)):
                log.debug(f"The tokens' fingerprint is {corpus.fingerprint}.")  # which the cache now keeps
            spec.step_source(1)  # a shuffled order by tokens needs all the lengths
            if config.model.trim_vocab:
                spec.used_ids()
            spec.meta_model()
            return spec
        except Damaged as damage:
            if str(damage) in found:
                raise
            found.add(str(damage))


def _verify(spec: RunSpec) -> None:
    for corpus in filter(None, (spec.train, spec.valid)):
        corpus.verify()
