"""The `dstrain` command.

Each module here parses its options, calls `dstrain.api` and prints. Slow imports wait for that call.
"""

import os
import sys
from typing import Annotated

import typer

from dstrain import __version__
from dstrain.cli.bench import bench
from dstrain.cli.chat import chat
from dstrain.cli.compare import compare
from dstrain.cli.doctor import doctor
from dstrain.cli.evaluate import evaluate
from dstrain.cli.experts import experts
from dstrain.cli.export import export
from dstrain.cli.generate import generate
from dstrain.cli.lm_eval import lm_eval
from dstrain.cli.plan import plan
from dstrain.cli.prepare import prepare
from dstrain.cli.preview import preview
from dstrain.cli.recipes import recipes
from dstrain.cli.report import report
from dstrain.cli.status import status
from dstrain.cli.submit import SubmitCommand, submit
from dstrain.cli.sweep import sweep, sweep_task
from dstrain.cli.train import train
from dstrain.distributed.console import show_messages
from dstrain.distributed.identity import without_launcher_arguments
from dstrain.distributed.signals import block_time_limit_signals
from dstrain.errors import DstrainError

app = typer.Typer(
    help="Diffusion adaptation and instruction tuning on DeepSpeed ZeRO-3.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_TRAINING = (train, sweep, preview, prepare, plan, bench, submit, status, report, compare)
for command in (*_TRAINING, export, generate, chat, evaluate, lm_eval, recipes, doctor):
    app.command(cls=SubmitCommand if command is submit else None)(command)
app.command(hidden=True)(sweep_task)
app.add_typer(experts, name="experts")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"dstrain {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line. A `DstrainError` is printed without a traceback, and sets the exit code."""
    block_time_limit_signals()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    show_messages()
    try:
        app(without_launcher_arguments(sys.argv[1:]), prog_name="dstrain")
    except DstrainError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
