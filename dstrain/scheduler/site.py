"""Load a Slurm job's resources and options, from a cluster's site file and the flags that override it."""

import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from dstrain.config.base import Names, Settings, as_list
from dstrain.config.loading import read_yaml
from dstrain.errors import UserError
from dstrain.scheduler.options import GpuRequest, option_values, split_option
from dstrain.scheduler.preemption import MAX_REQUEUES

_USUAL_LEAD_SECONDS = 300
_LISTS = ("sbatch", "srun", "setup")
_NO_LIMIT = ("infinite", "unlimited")
_FIELDS_OF_OPTIONS = {
    "--nodes": "nodes",
    "--ntasks-per-node": "tasks_per_node",
    "--cpus-per-task": "cpus_per_task",
    "--time": "time",
}
"""The sbatch options that other values are derived from. Given under `sbatch`, each sets its field."""


def seconds_of(time: str) -> int:
    """Convert a time limit, in any of sbatch's forms, to seconds.

    Example:
        >>> [seconds_of(time) for time in ("90", "1:30", "12:00:00", "2-12")]
        [5400, 90, 43200, 216000]
    """
    if time.lower() in _NO_LIMIT:
        return 0
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)
    if not match:
        raise ValueError(f"'{time}' is not a time limit. Write 90 (minutes), 12:00:00 or 2-00:00:00.")
    days, parts = match[1], [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86_400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _time_limit(time: str) -> str:
    seconds_of(time)
    return time


def _one_line(text: str) -> str:
    if not (text.strip() and text.isprintable()):
        raise ValueError(f"{text!r} must be one line of text.")
    return text


def _one_option(text: str) -> str:
    """Normalise an option to one argument, whether written `--exclude=n1`, `--exclude n1` or `-x n1`."""
    match = re.fullmatch(r"(--[a-z][\w-]*)(?:(?:=| +)(.*))?|(-[A-Za-z]) *(.*)", _one_line(text).strip())
    if not match:
        raise ValueError(f"'{text}' is not an option. Write one option an entry, such as --exclude=node7.")
    long, value, short, short_value = match.groups()
    if short:
        return short + short_value
    return long if value is None else f"{long}={value}"


def _signal_name(name: Any) -> Any:
    return name.upper().removeprefix("SIG") if isinstance(name, str) else name


Line = Annotated[str, AfterValidator(_one_line)]
Options = Annotated[tuple[Annotated[str, AfterValidator(_one_option)], ...], BeforeValidator(as_list)]


class Site(Settings):
    """The resources and Slurm options of a job. Each field is a flag of `dstrain submit`, described there."""

    nodes: PositiveInt = 1
    gpus_per_node: NonNegativeInt | None = None
    gpu_type: Line | None = None
    gpu_memory: Annotated[float, Field(gt=0)] | None = None
    tasks_per_node: PositiveInt | None = None
    cpus_per_task: PositiveInt | None = None
    mem: Line | None = None
    time: Annotated[str, AfterValidator(_time_limit)] | None = None
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    job_name: Line | None = None
    log_dir: Line | None = None
    sbatch: Options = ()
    srun: Options = ()
    setup: Names = ()
    program: Line | None = None
    signal: Annotated[Literal["USR1", "USR2"], BeforeValidator(_signal_name)] = "USR2"
    signal_lead: Annotated[int, Field(gt=0, lt=2**16)] | None = None
    max_requeues: NonNegativeInt = MAX_REQUEUES
    max_retries: NonNegativeInt = 3

    @model_validator(mode="before")
    @classmethod
    def _with_options_as_fields(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        fields, others = {}, []
        for option in as_list(values.get("sbatch")):
            name, value = split_option(_one_option(option)) if isinstance(option, str) else ("", "")
            if name in _FIELDS_OF_OPTIONS and (name == "--time" or value.isdecimal()):
                fields[_FIELDS_OF_OPTIONS[name]] = value
            else:
                others.append(option)
        return {**values, **fields, "sbatch": others} if fields else values

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        gpus = self.gpus_per_node if self.has_own_gpu_request else self.gpus
        if gpus and self.tasks_per_node not in (None, gpus):
            raise ValueError(
                f"{self.tasks_per_node} tasks a node cannot share {gpus} GPUs: each GPU takes one rank. "
                "Leave --tasks-per-node out, or pass --gpus-per-node 0 for a job on CPUs."
            )
        if "--output" in option_values(self.sbatch):
            raise ValueError("submit names the log itself. Choose its folder with --log-dir.")
        if self.signal_lead and 0 < self._seconds <= self.signal_lead:
            raise ValueError(
                f"The signal would come {self.signal_lead} s before the end of a job of {self._seconds} s. "
                "Lower --signal-lead, or raise --time."
            )
        return self

    @property
    def gpus(self) -> int:
        """The number of GPUs on each node, however they were asked for. It is 1 by default."""
        if request := self.gpu_request:
            return request.per_node(self.nodes, self._stated_tasks or 1)
        if "--ntasks-per-gpu=1" in self.sbatch and self.gpus_per_node is None:
            return self._stated_tasks or 1
        return 1 if self.gpus_per_node is None else self.gpus_per_node

    @property
    def gpu_request(self) -> GpuRequest | None:
        """The request for GPUs in the `sbatch` options or an SBATCH_* variable, if there is one."""
        return GpuRequest.of(self.sbatch, use_variables=self.gpus_per_node is None and not self.gpu_type)

    @property
    def has_own_gpu_request(self) -> bool:
        """Whether there is a `gpu_request`. Some clusters accept only forms like --gres=gpu:8."""
        return self.gpu_request is not None

    @property
    def inherits_gpu_request(self) -> bool:
        """Whether the `gpu_request` comes from an SBATCH_* variable."""
        return self.gpu_request != GpuRequest.of(self.sbatch, use_variables=False)

    @property
    def has_memory_request(self) -> bool:
        """Whether the user has asked for memory: by `mem`, an `sbatch` option or an SBATCH_MEM_* variable."""
        in_environment = any(os.environ.get(f"SBATCH_MEM_PER_{unit}") for unit in ("NODE", "CPU", "GPU"))
        in_options = any(re.match(r"--mem(=|-per-)", option) for option in self.sbatch)
        return bool(self.mem) or in_options or in_environment

    @property
    def tasks(self) -> int:
        """The number of tasks, and so of ranks, on each node."""
        is_per_task = self.gpu_request and self.gpu_request.is_per_task
        return self._stated_tasks or (1 if is_per_task else self.gpus) or 1

    @property
    def _stated_tasks(self) -> int | None:
        in_all = option_values(self.sbatch).get("--ntasks", "")
        shared_out = math.ceil(int(in_all) / self.nodes) if in_all.isdecimal() else None
        return self.tasks_per_node or self.gpus_per_node or shared_out

    @property
    def cpus(self) -> int:
        """The number of CPUs for each task."""
        per_gpu = option_values(self.sbatch).get("--cpus-per-gpu", "")
        return self.cpus_per_task or (int(per_gpu) if per_gpu.isdecimal() else 4 if self.gpus else 1)

    @property
    def lead(self) -> int:
        """The seconds by which the time-limit signal precedes the limit.

        The default is capped at a quarter of the limit, so that a short job still has time to train.
        """
        return self.signal_lead or min(_USUAL_LEAD_SECONDS, self._seconds // 4) or _USUAL_LEAD_SECONDS

    @property
    def _seconds(self) -> int:
        """The time limit, or 0 if there is none or the partition sets it."""
        with suppress(ValueError):  # sbatch will refuse a malformed variable
            return seconds_of(self.time or os.environ.get("SBATCH_TIMELIMIT", "0"))
        return 0

    def for_one_process(self) -> Self:
        """Return a copy for a single task on one node, with one GPU only if any were asked for."""
        gpus = min(1, self.gpus_per_node or 0)
        sbatch = tuple(option for option in self.sbatch if split_option(option)[0] != "--ntasks")
        if request := self.gpu_request:
            sbatch = tuple(map(request.cut_to_one, sbatch))
        return self.model_copy(
            update={"nodes": 1, "tasks_per_node": 1, "gpus_per_node": gpus, "sbatch": sbatch}
        )


def load_site(path: str | Path | None, flags: Mapping[str, Any]) -> Site:
    """Read the site file, if there is one, and apply the command line's flags to it.

    Args:
        path: The site file. By default $DSTRAIN_SITE, or else `dstrain/site.yaml` in the user's config
            folder.
        flags: Values by field name, with None for a flag not given. `sbatch`, `srun` and `setup` add to the
            file's lists, and any other flag replaces the file's value.
    """
    values = _read(found) if (found := _find(path)) else {}
    for name, value in flags.items():
        if name in _LISTS:
            values[name] = [*as_list(values.get(name)), *as_list(value)]
        elif value is not None:
            values[name] = value
    return Site.parse(values)


def _find(path: str | Path | None) -> Path | None:
    if named := path or os.environ.get("DSTRAIN_SITE"):
        return Path(named).expanduser()
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "dstrain", "site.yaml").expanduser()
    return usual if usual.exists() else None


def _read(path: Path) -> dict[str, Any]:
    values = {key.replace("-", "_"): value for key, value in read_yaml(path).items() if value is not None}
    try:
        Site.parse({"gpus_per_node": 0, **values})  # its task count may be meant for jobs on CPUs
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return values
