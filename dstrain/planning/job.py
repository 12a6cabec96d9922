"""`PlannedJob`, a config on a cluster, which is the input of the memory and duration estimates."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import psutil
import torch

from dstrain.config.schema import Config
from dstrain.engine.ds_config import DeepSpeedConfig, ZeroSettings
from dstrain.planning.footprint import Footprint, trace
from dstrain.planning.workload import Workload
from dstrain.scheduler.site import Site
from dstrain.storage.tensors import DTYPES

GIB = 2**30
USUAL_GPU_BYTES = 80 * GIB


@dataclass(frozen=True)
class Cluster:
    """The nodes, ranks and memory that a job would run on."""

    nodes: int
    ranks_per_node: int
    device: str
    """`cuda` or `cpu`."""
    rank_bytes: int
    """The memory available to a rank: its GPU's, or its share of the node's."""
    node_bytes: int | None = None
    """The host memory of a node, or None if it was not stated."""

    @classmethod
    def of(cls, site: Site) -> "Cluster":
        """Describe a site's cluster. A rank's memory defaults to this machine's, or to an 80 GiB GPU."""
        node_bytes = _slurm_bytes(site.mem)
        if site.gpu_memory:
            rank_bytes = int(site.gpu_memory * GIB)
        elif not site.gpus:
            rank_bytes = (node_bytes or psutil.virtual_memory().total) // site.tasks
        elif torch.cuda.is_available():
            rank_bytes = torch.cuda.get_device_properties(0).total_memory
        else:
            rank_bytes = USUAL_GPU_BYTES
        return cls(site.nodes, site.tasks, "cuda" if site.gpus else "cpu", rank_bytes, node_bytes)

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def precision(self, wanted: str) -> str:
        """Resolve `train.precision`: "auto" is bf16 on GPUs and fp32 on CPUs."""
        return wanted if wanted != "auto" else "bf16" if self.device == "cuda" else "fp32"


@dataclass(frozen=True)
class PlannedJob:
    """A config on a cluster, with the workload and the traced footprint that estimates are made from.

    `config` and `cluster` may be replaced without a new trace, if the micro-batches become no larger.
    """

    config: Config
    cluster: Cluster
    workload: Workload
    footprint: Footprint

    @classmethod
    def of(cls, workload: Workload, cluster: Cluster) -> "PlannedJob":
        """Trace the workload in the precision that it would have on the cluster."""
        config = workload.spec.config
        dtype = DTYPES[cluster.precision(config.train.precision)]
        return cls(config, cluster, workload, trace(workload, dtype, cluster.device))

    @property
    def precision(self) -> str:
        return self.cluster.precision(self.config.train.precision)

    @property
    def element_bytes(self) -> int:
        """The bytes of one weight or activation in the job's precision."""
        return DTYPES[self.precision].itemsize

    @cached_property
    def _ds_config(self) -> DeepSpeedConfig:
        return replace(self.workload.spec, config=self.config).ds_config(self.precision)

    @property
    def zero(self) -> dict[str, Any]:
        """DeepSpeed's `zero_optimization` section, as the run would have it."""
        return self._ds_config["zero_optimization"]

    @property
    def buffers(self) -> ZeroSettings:
        return ZeroSettings.of(self._ds_config, self.cluster.ranks)

    @property
    def reduced_bytes(self) -> int:
        """The bytes of one gradient element while it is summed over the ranks."""
        return DTYPES[self.buffers.reduced_in].itemsize

    @property
    def gathers(self) -> list[int]:
        """The size, in elements, of each all-gather of a micro-batch."""
        if self.is_resident or (self.cluster.ranks == 1 and not self.offloads("param")):
            return []
        persistent = self.buffers.persistent
        return [size for size in self.footprint.gathers if size > persistent]

    def offloads(self, what: str) -> bool:
        """Return whether "param" or "optimizer" state is offloaded from a GPU to its host."""
        place = (self.zero.get(f"offload_{what}") or {}).get("device")
        return place == "cpu" and self.cluster.device == "cuda"

    @property
    def is_resident(self) -> bool:
        """Whether every weight stays gathered on every rank, as with `zero3_resident`."""
        return self.buffers.persistent >= self.footprint.weights.largest

    @property
    def tokens(self) -> int:
        """The tokens in the fullest micro-batch under the current `config` and `cluster`."""
        longest = self.workload.longest
        share = math.ceil(self.workload.step_tokens / self.cluster.ranks) + longest
        return min(self.footprint.tokens, max(longest, min(self.config.train.micro_batch_tokens, share)))


def _slurm_bytes(mem: str | None) -> int | None:
    """Read sbatch's --mem, where 0 asks for all that a node has."""
    match = re.fullmatch(r"(\d+)([KMGT]?)B?", (mem or "").upper())
    return int(match[1]) << {"K": 10, "G": 30, "T": 40}.get(match[2], 20) or None if match else None
