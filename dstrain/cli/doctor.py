"""The `dstrain doctor` command."""

import json
from typing import Annotated

import typer

from dstrain.cli import options

_VERDICTS = {True: "ok", False: "FAILED", None: "not checked"}


def doctor(
    output: Annotated[str, typer.Option(help="The folder that all ranks must see.")] = ".",
    ranks: options.Ranks = None,
    as_json: options.AsJson = False,
) -> None:
    """Check devices, collectives, storage and kernels, here or under srun. Exits with 1 on a fault."""
    from dstrain.api.doctor import doctor
    from dstrain.distributed.identity import is_main_process

    diagnosis = doctor(output, ranks=ranks)
    if not is_main_process():
        return  # with 0, or the launcher might kill the main process before it has printed
    if as_json:
        findings = [finding._asdict() for finding in diagnosis.findings]
        print(json.dumps({"healthy": diagnosis.healthy, "findings": findings}))
    else:
        for topic, passed, detail in diagnosis.findings:
            print(f"{topic:<12}{_VERDICTS[passed]:<13}{detail}")
    if not diagnosis.healthy:
        raise typer.Exit(1)
