"""Write an HTML report of one or more runs."""

from pathlib import Path

from dstrain.config.arguments import checked
from dstrain.errors import UserError, explaining_os_error
from dstrain.extras import require
from dstrain.storage import atomic
from dstrain.studies.history import read_histories


@checked
def report(*runs: str | Path, output: str | Path | None = None) -> Path:
    """Write one self-contained HTML page with the curves, samples and settings of one or more runs.

    This needs the `report` extra.

    Args:
        *runs: Run folders. Their curves are overlaid.
        output: The file to write, or an existing folder for `report.html`. By default that file goes in the
            run's folder, or for several runs in the working directory.

    Returns:
        The path of the page.

    Example:
        >>> print(dstrain.report("runs/de-en"))
        runs/de-en/report.html
    """
    if not runs:
        raise UserError("Name at least one run folder to report on.")
    require("report", "A report")
    from dstrain.studies.page import page

    text = page(read_histories(runs))
    target = Path(output or Path(runs[0] if len(runs) == 1 else ".", "report.html")).expanduser()
    if target.is_dir():
        target /= "report.html"
    with explaining_os_error(f"Cannot write {target}", UserError, "Choose another file with --output."):
        target.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(target, text)
    return target
