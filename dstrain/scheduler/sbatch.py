"""Generate a Slurm job script from the shipped template, and submit it with sbatch."""

import math
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from dstrain.config.shipped import shipped_folder
from dstrain.distributed import slurm
from dstrain.errors import DstrainError, RankLost, UserError, explaining_os_error
from dstrain.scheduler.environment import carried_variables, submitting_environment
from dstrain.scheduler.options import option_values
from dstrain.scheduler.preemption import LEAD_VARIABLE, SCRIPT_REQUEUES_VARIABLE
from dstrain.scheduler.site import Site
from dstrain.storage import atomic

_STRAGGLER_SECONDS = 120
_MEMORY_MARGIN = 1.25
_RESUMING_COMMANDS = ("prepare", "generate", "evaluate", "lm-eval", "compare")


@dataclass(frozen=True)
class BatchJob:
    """A dstrain command to run as a Slurm job, from which the sbatch options and script are generated."""

    site: Site
    name: str
    """The job's name, unless `site.job_name` sets one."""
    folder: Path
    """Where the job's log, script and config go."""
    arguments: tuple[str, ...]
    """The command-line arguments after `dstrain`."""
    config: str | None = None
    """A training job's config as YAML text, which the script saves and passes as the last argument."""
    array: int | None = None
    """The number of tasks, for a job array. Each task gets its number as --index."""
    max_parallel: int | None = None
    """The most tasks of the array that may run at once."""
    planned_host_bytes: int | None = None
    """The estimated host memory that each node needs. A cluster's default allocation is often less."""
    experts: int = 0
    """The number of experts to train. If the array has fewer tasks, each trains several."""
    is_sweep: bool = False
    """Whether `config` has a line for each task, which gets that line in place of --index."""

    def __post_init__(self) -> None:
        for path in map(str, (self.folder, Path.cwd())):
            if not path.isprintable():
                raise UserError(f"A job script cannot name the folder {path!r}. Use one with a plainer name.")
        if "\\" in str(self.folder):
            raise UserError(f"Slurm cannot log to {self.folder}, which has a backslash. Pass --log-dir.")

    @property
    def planned_mem(self) -> str | None:
        """The --mem to request: the estimate plus a margin. None without one, or if the user set memory."""
        if not self.planned_host_bytes or self.site.has_memory_request:
            return None
        return f"{math.ceil(_MEMORY_MARGIN * self.planned_host_bytes / 2**30)}G"

    @property
    def resumes(self) -> bool:
        """Whether the command goes on from where it was stopped. Only such a job requeues itself."""
        return self.config is not None or self.arguments[0] in _RESUMING_COMMANDS

    def log(self, job: str) -> Path:
        """Return the log file of the job whose id is `job`. For an array, a glob of its tasks' logs."""
        return self.folder / (f"{job}_*.log" if self.array else f"{job}.log")

    def options(self) -> list[str]:
        """Return the job's sbatch options, with the user's own last so that they take precedence."""
        site, own = self.site, option_values(self.site.sbatch)
        throttle = f"%{self.max_parallel}" if self.max_parallel else ""
        values = {
            "job-name": site.job_name or re.sub(r"[^\w.-]+", "_", self.name),
            "array": f"0-{self.array - 1}{throttle}" if self.array else None,
            "nodes": site.nodes,
            "ntasks-per-node": site.tasks,
            "gpus-per-node": self._gpus_per_node(),
            "cpus-per-task": None if "--cpus-per-gpu" in own else site.cpus,  # Slurm refuses both
            "mem": site.mem or self.planned_mem,
            **{name: getattr(site, name) for name in ("time", "partition", "account", "qos", "constraint")},
            "chdir": Path.cwd(),
            "output": f"{str(self.folder).replace('%', '%%')}/{'%A_%a' if self.array else '%j'}.log",
            "open-mode": "append",
            "signal": f"{site.signal}@{site.lead}" if self.resumes else None,
        }
        ours = [f"--{name}={value}" for name, value in values.items() if value is not None]
        # --ntasks-per-node already gives each GPU one task, and Slurm refuses both.
        return [*ours, "--requeue", *(option for option in site.sbatch if option != "--ntasks-per-gpu=1")]

    def _gpus_per_node(self) -> str | None:
        """Ask by the node, not by the task: NCCL's fastest paths need a rank to see its neighbours' GPUs."""
        site, request = self.site, self.site.gpu_request
        if request is None:
            return (
                (f"{site.gpu_type}:{site.gpus}" if site.gpu_type else str(site.gpus)) if site.gpus else None
            )
        if request.option == "--gpus" and site.nodes > 1:  # alone, it lets Slurm spread the GPUs unevenly
            return re.sub(r"\d+$", str(site.gpus), request.value)
        return None

    def script(self) -> str:
        """Return the text of the job script."""
        parts = {
            "directives": [f"#SBATCH {_directive(option)}" for option in self.options()],
            "limits": self._limits(),
            "carried": [
                f"export {name}={shlex.quote(value)}" for name, value in carried_variables(self.site)
            ],
            "setup": list(self.site.setup),
            "frozen_config": self._frozen_config(),
            "environment": self._environment(),
            "command": [self._command()],
        }
        template = (shipped_folder("slurm") / "train.sbatch").read_text(encoding="utf-8")

        def fill(field: re.Match[str]) -> str:
            text = "\n".join(parts[field[1]])
            return text and text + field[2]

        return re.sub(r"\{\{(\w+)\}\}(\n?)", fill, template)  # in one pass, so users' braces stay

    def _limits(self) -> list[str]:
        return [
            f"max_requeues={self.site.max_requeues if self.resumes else 0}",
            f"max_retries={self.site.max_retries}",
            f'failures_file={shlex.quote(str(self.folder))}/"$job.failures"',
        ]

    def _frozen_config(self) -> list[str]:
        """Return the script's lines that write the embedded config to `<job id>.yaml` at each start."""
        if self.config is None:
            return []
        copy = 'sed -n "$((${SLURM_ARRAY_TASK_ID:-0} + 1))p"' if self.is_sweep else "cat"
        return [
            "# Slurm keeps this script, so every start of the job gets the config as it was submitted.",
            f'config={shlex.quote(str(self.folder))}/"$SLURM_JOB_ID.yaml"',
            f"{copy} >\"$config\" <<'END_OF_CONFIG'",  # no line of a YAML mapping is a bare word
            self.config.rstrip("\n"),
            "END_OF_CONFIG",
        ]

    def _environment(self) -> list[str]:
        lines = [] if self.site.gpus else ["export CUDA_VISIBLE_DEVICES="]
        if self.resumes:
            lines.append(f"export {LEAD_VARIABLE}={self.site.lead} {SCRIPT_REQUEUES_VARIABLE}=1")
            lines.append(f"export {RankLost.EXIT_CODE_VARIABLE}={os.EX_TEMPFAIL}")
        return lines

    def _command(self) -> str:
        # Some versions of srun do not take --cpus-per-task from the job.
        srun = ["srun", f"--cpus-per-task={self.site.cpus}", "--kill-on-bad-exit=1", "--export=ALL"]
        srun += [f"--wait={_STRAGGLER_SECONDS}"] if self.config else []
        program = self.site.program or shlex.join([sys.executable, "-m", "dstrain"])
        rest = ' --index "$SLURM_ARRAY_TASK_ID"' if self.array and not self.is_sweep else ""
        rest += f" --stride {self.array}" if self.array and self.array < self.experts else ""
        rest += ' "$config"' if self.config else ""
        return f"{shlex.join([*srun, *self.site.srun])} \\\n    {program} {shlex.join(self.arguments)}{rest}"


def _directive(option: str) -> str:
    """Quote for an #SBATCH line. Unlike a shell, sbatch honours a backslash inside any quotes."""
    name, equals, value = option.partition("=") if option.startswith("--") else (option[:2], "", option[2:])
    if not re.fullmatch(r"[\w@%+=:,./-]*", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    # Anywhere in a line, either of these words would split the job in two.
    return name + equals + re.sub(r"(?i)(het|pack)(job)", r"\1\\\2", value)


def require_sbatch() -> None:
    """Raise `UserError` unless sbatch is on the PATH."""
    if not shutil.which("sbatch"):
        raise UserError(
            "There is no sbatch on this machine. Submit from a cluster's login node, "
            "see the script with --dry-run, or run here with `dstrain train`."
        )


def submit_job(job: BatchJob) -> str:
    """Submit `job` with sbatch, keep its script as `<job id>.sbatch` in `job.folder`, and return the id."""
    script = atomic.partial_path(job.folder / "job.sbatch")
    with explaining_os_error(f"Cannot write to {job.folder}", UserError, "Choose another place."):
        job.folder.mkdir(parents=True, exist_ok=True)  # without it, Slurm fails the job and leaves no log
        script.write_text(job.script(), encoding="utf-8", errors="surrogateescape")
    try:
        # As arguments too, since variables such as SBATCH_PARTITION outrank the script's own lines.
        command = ["sbatch", "--parsable", *job.options(), str(script)]
        answer = slurm.run_command(*command, environment=submitting_environment(job.site))
    except DstrainError as error:
        script.unlink()
        raise UserError(f"Slurm did not take the job: {error}") from None
    # A site's wrapper may print a notice first, and a federation adds `;cluster`.
    job_id = answer.rpartition("\n")[2].partition(";")[0]
    if not job_id.isdigit():
        script.unlink()
        raise DstrainError(f"sbatch answered '{answer}', which is not a job id. See squeue for the job.")
    script.rename(job.folder / f"{job_id}.sbatch")
    return job_id
