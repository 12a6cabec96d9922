"""Choose the environment of sbatch, and the variables that a job's script sets for itself."""

import os
import re
from collections.abc import Iterator

from dstrain.scheduler.options import GPU_VARIABLES, is_gpu_entry, option_values
from dstrain.scheduler.site import Site

_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_OF_ENCLOSING_JOB = re.compile(r"(SLURM|PMI|PMIX|MASTER)_.*|(LOCAL_)?(RANK|WORLD_SIZE)")
_UNWANTED = ("SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_NO_KILL", "SBATCH_SIGNAL", "SBATCH_WAIT")
"""These would multiply the job, split its log, keep it on a dead node, kill it, or make `submit` hang."""
_CARRIED = re.compile(r"(DSTRAIN|HF|HUGGINGFACE|TRANSFORMERS|WANDB)_\w+|XDG_CACHE_HOME", re.ASCII)
_SECRET_NAME = re.compile(r"TOKEN$|KEY|SECRET|PASSWORD|HEADERS")
_URL_WITH_PASSWORD = re.compile(r"://[^/]*@")


def submitting_environment(site: Site) -> dict[str, str]:
    """Return sbatch's environment: this one, without what would mislead sbatch or the new job's srun."""
    environment = {name: value for name, value in os.environ.items() if name not in _UNWANTED}
    if "SLURM_JOB_ID" in environment:
        for name in filter(_OF_ENCLOSING_JOB.fullmatch, set(environment) - set(_CLIENT_VARIABLES)):
            del environment[name]
    if not site.inherits_gpu_request:  # Slurm would refuse a second form of request, or add it
        for option, name in GPU_VARIABLES.items():
            entries = environment.pop(name, "").split(",")
            if others := ",".join(entry for entry in entries if not is_gpu_entry(option, entry)):
                environment[name] = others
    return environment


def export_setting(site: Site) -> str:
    """Return the value of sbatch's --export, as the user's options or variables set it."""
    return option_values(site.sbatch).get("--export") or os.environ.get("SBATCH_EXPORT") or "ALL"


def carried_variables(site: Site) -> Iterator[tuple[str, str]]:
    """Yield the variables that say where caches and plug-ins are, which `--export=NONE` would drop.

    A site may force that option unseen, so a script always sets them. Secrets are never written to it.
    """
    assigned = {entry.partition("=")[0] for entry in export_setting(site).split(",") if "=" in entry}
    for name, value in sorted(os.environ.items()):
        is_secret = _SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value)
        is_for_this_python = name == "PYTHONPATH" and not site.program
        if (_CARRIED.fullmatch(name) or is_for_this_python) and name not in assigned and not is_secret:
            yield name, value
