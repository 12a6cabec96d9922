"""Write an HTML report of runs, sweeps and libraries of experts."""

from pathlib import Path

from dstrain.config.arguments import checked
from dstrain.errors import UserError, explaining_os_error
from dstrain.extras import require
from dstrain.storage import atomic


@checked
def report(*runs: str | Path, output: str | Path | None = None) -> Path:
    """Write one self-contained HTML page with the curves, scores, samples and settings of runs.

    This needs the `report` extra.

    Args:
        *runs: Folders of runs, sweeps or libraries of experts. Their curves are overlaid, and runs that
            differ only in their seeds are one line with a band.
        output: The file to write, or an existing folder for `report.html`. By default that file goes in the
            folder that was given, or for several in the working directory.

    Returns:
        The path of the page.

    Example:
        >>> print(dstrain.report("runs/de-en"))
        runs/de-en/report.html
    """
    if not runs:
        raise UserError("Name at least one run folder to report on.")
    require("report", "A report")
    from dstrain.studies.pages.page import page
    from dstrain.studies.pages.series import read_study

    text = page(read_study(runs))
    target = Path(output or Path(runs[0] if len(runs) == 1 else ".", "report.html")).expanduser()
    if target.is_dir():
        target /= "report.html"
    with explaining_os_error(f"Cannot write {target}", UserError, "Choose another file with --output."):
        target.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(target, text)
    return target
