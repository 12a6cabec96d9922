"""The `dstrain report` command."""

from typing import Annotated

from typer import Argument, Option


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Folders of runs, sweeps or libraries.")],
    output: Annotated[str | None, Option(help="[default: report.html, in a lone RUN or else here]")] = None,
) -> None:
    """Write one self-contained HTML page of curves, scores, samples and settings, and print its path."""
    from dstrain.api.report import report

    print(report(*runs, output=output))
