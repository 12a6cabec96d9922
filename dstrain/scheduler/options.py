"""Read what a user's own sbatch options, and the SBATCH_* variables, ask Slurm for."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from dstrain.errors import UserError

_LONG_NAMES = {
    "-a": "--array",
    "-c": "--cpus-per-task",
    "-G": "--gpus",
    "-N": "--nodes",
    "-n": "--ntasks",
    "-o": "--output",
    "-t": "--time",
    "--tasks-per-node": "--ntasks-per-node",
}
GPU_VARIABLES = {
    "--gres": "SBATCH_GRES",
    "--gpus-per-node": "SBATCH_GPUS_PER_NODE",
    "--gpus": "SBATCH_GPUS",
    "--gpus-per-socket": "SBATCH_GPUS_PER_SOCKET",
    "--gpus-per-task": "SBATCH_GPUS_PER_TASK",
    "--tres-per-task": "SBATCH_TRES_PER_TASK",
}
"""Each option that can ask for GPUs, with the variable that stands for it."""


def split_option(option: str) -> tuple[str, str]:
    """Return an option's long name and its value.

    Example:
        >>> split_option("-N4"), split_option("--gres=gpu:8"), split_option("--exclusive")
        (('--nodes', '4'), ('--gres', 'gpu:8'), ('--exclusive', ''))
    """
    name, _, value = option.partition("=") if option.startswith("--") else (option[:2], "", option[2:])
    return _LONG_NAMES.get(name, name), value


def option_values(options: Sequence[str]) -> dict[str, str]:
    """Return each option's value by its long name. As for sbatch, the last one counts."""
    return dict(map(split_option, options))


def is_gpu_entry(option: str, entry: str) -> bool:
    """Whether an entry in the comma-separated value of one of `GPU_VARIABLES` asks for GPUs."""
    return bool(entry) if option.startswith("--gpus") else bool(re.match(r"(gres[:/])?gpu($|[:=])", entry))


class GpuRequest(NamedTuple):
    """A request for GPUs in one of Slurm's own forms."""

    option: str
    value: str
    sockets_per_node: str | None = None

    @classmethod
    def of(cls, options: Sequence[str], use_variables: bool) -> "GpuRequest | None":
        """Find the request among `options`, or else, with `use_variables`, in the environment."""
        given = option_values(options)
        inherited = {option: os.environ.get(name, "") for option, name in GPU_VARIABLES.items()}
        for values in (given, inherited | given) if use_variables else (given,):
            for option in GPU_VARIABLES:
                entries = [text for text in values.get(option, "").split(",") if is_gpu_entry(option, text)]
                if entries:
                    return cls(option, ",".join(entries), given.get("--sockets-per-node"))
        return None

    def __str__(self) -> str:
        return f"{self.option}={self.value}"

    @property
    def number(self) -> int:
        """The GPUs of all types that the value names. An entry without a number is one GPU."""
        numbers = (re.split("[:=]", entry)[-1] for entry in self.value.split(","))
        return sum(int(number) if number.isdecimal() else 1 for number in numbers)

    @property
    def is_per_task(self) -> bool:
        return self.option.endswith("-per-task")

    def per_node(self, nodes: int, tasks_per_node: int) -> int:
        """Return the GPUs that each node gets. `tasks_per_node` counts only for a request by the task."""
        if self.option == "--gpus":
            if self.number % nodes:
                raise UserError(f"{self} does not divide among {nodes} nodes. Ask for as many on each.")
            return self.number // nodes
        if self.option == "--gpus-per-socket":
            if not (self.sockets_per_node or "").isdecimal():
                raise UserError(f"{self} needs --sbatch=--sockets-per-node=N.")
            return self.number * int(self.sockets_per_node or 0)
        return self.number * (tasks_per_node if self.is_per_task else 1)

    def cut_to_one(self, option: str) -> str:
        """Return an sbatch option, asking for one GPU if it is this request and otherwise unchanged."""
        name, value = split_option(option)
        if name != self.option or self.number < 2:
            return option
        first = self.value.partition(",")[0]
        others = [entry for entry in value.split(",") if not is_gpu_entry(name, entry)]
        return f"{name}=" + ",".join([re.sub(r"(?<![^:=])\d+$", "1", first), *others])
