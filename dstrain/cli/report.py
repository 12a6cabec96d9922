"""The `dstrain report` command."""

from typing import Annotated

from typer import Argument, Option


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Run folders. Their curves overlay.")],
    output: Annotated[
        str | None, Option(help="[default: report.html, in a lone run's folder or else here]")
    ] = None,
) -> None:
    """Write one self-contained HTML page of curves, samples and settings, and print its path."""
    from dstrain.api.report import report

    print(report(*runs, output=output))
