"""The `dstrain submit` command, which queues a run or any other dstrain command on Slurm."""

from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand, TyperGroup

from dstrain.cli import options
from dstrain.errors import UserError, did_you_mean

_QUEUED = "queued command"


class SubmitCommand(TyperCommand):
    """A command class that sets aside the words after `--`, which would otherwise be parsed as CONFIG."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta[_QUEUED] = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])


def submit(
    context: typer.Context,
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="CONFIG [section.key=value]... | -- COMMAND",
            help="A run to train, or after `--` any other dstrain command.",
        ),
    ] = None,
    nodes: options.Nodes = None,
    gpus_per_node: options.GpusPerNode = None,
    gpu_type: Annotated[str | None, Option(help="The cluster's name for a kind of GPU.")] = None,
    gpu_memory: options.GpuMemory = None,
    tasks_per_node: Annotated[
        int | None,
        Option("--tasks-per-node", "--ntasks-per-node", min=1, help="Ranks a node, on CPUs.  [default: 1]"),
    ] = None,
    cpus_per_task: Annotated[int | None, Option(min=1, help="[default: 4 with a GPU, else 1]")] = None,
    mem: options.Mem = None,
    time: Annotated[str | None, Option(help="The time limit of a job: 90, 12:00:00 or 2-00:00:00.")] = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
    constraint: str | None = None,
    job_name: Annotated[str | None, Option(help="[default: the run folder's name]")] = None,
    log_dir: Annotated[str | None, Option(help="[default: slurm/ in the run folder, or slurm-logs/]")] = None,
    sbatch: Annotated[list[str] | None, Option(help="One more option for sbatch. Can be repeated.")] = None,
    srun: Annotated[list[str] | None, Option(help="One more option for srun. Can be repeated.")] = None,
    setup: Annotated[
        list[str] | None,
        Option(help="A shell line to run first, such as `module load cuda`. Can be repeated."),
    ] = None,
    program: Annotated[
        str | None, Option(help="Shell words that start dstrain on a node.  [default: this installation]")
    ] = None,
    signal: Annotated[str | None, Option(help="Time-limit signal: USR1, or by default USR2.")] = None,
    signal_lead: Annotated[
        int | None, Option(min=1, help="Seconds from that signal to the time limit.  [default: 300]")
    ] = None,
    max_requeues: Annotated[int | None, Option(min=0, help="[default: 20]")] = None,
    max_retries: Annotated[
        int | None, Option(min=0, help="Requeues in a row after a lost rank or node.  [default: 3]")
    ] = None,
    max_parallel: Annotated[
        int | None, Option(min=1, help="The most experts of a library, or runs of a sweep, at once.")
    ] = None,
    vary: options.Vary = None,
    seeds: options.Seeds = None,
    site: Annotated[
        str | None,
        Option(
            help="YAML with the cluster's options.  [default: $DSTRAIN_SITE or ~/.config/dstrain/site.yaml]"
        ),
    ] = None,
    accept_changes: options.AcceptChanges = False,
    no_check: Annotated[
        bool, Option("--no-check", help="Do not plan, or read the model and data, which may not exist yet.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the script, and queue nothing.")] = False,
) -> None:
    """Queue a run or a sweep on Slurm. A run saves before each time limit, and requeues itself to go on."""
    from dstrain.api.submit import submit, submit_command
    from dstrain.scheduler.site import Site, load_site

    settings = load_site(site, {name: context.params[name] for name in Site.model_fields})
    command = context.meta[_QUEUED]
    command = command[1:] if command[:1] == ["dstrain"] else command
    if bool(words) == bool(command):
        raise UserError("Give either a CONFIG to train, or `--` and then another dstrain command.")
    parsed = _parse(context.find_root(), command) if command else {}
    trains_experts = command[:2] == ["experts", "train"]
    if parsed.get("index") is not None or parsed.get("stride") is not None:
        raise UserError(
            "The job array numbers its tasks, so leave --index and --stride out. To choose, set experts.only."
        )
    if command[:1] == ["sweep"]:
        vary, seeds = [*(vary or ()), *(parsed["vary"] or ())], parsed["seeds"] or seeds or 1
    if command[:1] in (["train"], ["sweep"]) or trains_experts:
        words = [parsed["config"], *(parsed["overrides"] or ())]
        accept_changes = accept_changes or parsed["accept_changes"]
    if words:
        submission = submit(
            words[0],
            words[1:],
            site=settings,
            accept_changes=accept_changes,
            check=not no_check,
            dry_run=dry_run,
            experts=trains_experts,
            max_parallel=max_parallel,
            vary=vary or (),
            seeds=seeds,
        )
    elif vary or seeds or max_parallel:
        raise UserError("--vary, --seeds and --max-parallel are for arrays of training runs, from a CONFIG.")
    else:
        submission = submit_command(command, site=settings, on_ranks="ranks" in parsed, dry_run=dry_run)
    if not submission.script:
        done = (
            "Each run is finished, running or queued"
            if vary or seeds
            else "The library has all of its experts"
        )
        print(f"{done}, so nothing was queued.")
    elif dry_run:
        print(submission.script.rstrip())
    else:
        print(f"Submitted job {submission.job_id}\nLog: {submission.log}")
        if submission.further_job_ids:
            print(
                f"Slurm allows no larger array, so the rest are jobs {', '.join(submission.further_job_ids)}"
            )


def _parse(parent: Any, words: list[str]) -> dict[str, Any]:
    """Parse a queued command's words into its parameters, so that a mistake shows before queueing."""
    names = parent.command.list_commands(parent)
    if not words or words[0] not in names:
        name = " ".join(words[:1])
        raise UserError(f"`{parent.command_path}` has no command '{name}'. {did_you_mean(name, names)}")
    command = parent.command.get_command(parent, words[0])
    context = command.make_context(words[0], words[1:], parent=parent)
    if isinstance(command, TyperGroup):
        return _parse(context, words[1:])
    if context.params.get("ranks"):
        raise UserError("Slurm starts the ranks, so leave --ranks out and pass --gpus-per-node to submit.")
    return context.params
