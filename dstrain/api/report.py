"""Write one HTML page about some runs."""

from pathlib import Path

from dstrain.errors import UserError, explaining_os_error
from dstrain.extras import require
from dstrain.storage import atomic
from dstrain.studies.history import read_histories


def report(*runs: str | Path, output: str | Path | None = None) -> Path:
    """By default the page is report.html: in a lone run's folder, or else in the working directory."""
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
