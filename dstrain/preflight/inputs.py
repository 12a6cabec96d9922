"""Open a public function's config or data, so that every rank can read any rows that are in memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from dstrain.config.loading import ConfigSource, Overrides
from dstrain.config.schema import Config
from dstrain.distributed.identity import is_main_process, launched_identity
from dstrain.distributed.launch import reporting_errors_once, run_job
from dstrain.distributed.worker import Job
from dstrain.errors import UserError
from dstrain.storage.atomic import wait_for_path

if TYPE_CHECKING:
    from dstrain.data.memory.files import RowFiles
    from dstrain.distributed.ranks import Ranks

ROWS_FOLDER = "rows"
"""The subfolder of a config's `output` that holds the rows which it was given in memory."""


@contextmanager
def open_config(
    config: ConfigSource, overrides: Overrides, *, keep: bool = False, on_ranks: bool = False
) -> Iterator[Config]:
    """Load a config, and yield it with a file in place of any rows in memory.

    Args:
        keep: Put the files in the config's `output` for good. All nodes see that folder, and unlike the
            token cache it is still there for a queued job or a resume. Otherwise they end with the block.
        on_ranks: Whether, under a launcher, every rank makes this call.
    """
    from dstrain.data.memory.files import RowFiles  # they import NumPy
    from dstrain.data.memory.sources import ConfigWithRows

    writes = not (keep and on_ranks) or is_main_process()
    with ExitStack() as stack:
        with reporting_errors_once() if on_ranks else nullcontext():
            given = ConfigWithRows(config, overrides)
            folder = Path(given.config.output, ROWS_FOLDER) if keep else None
            files = stack.enter_context(RowFiles(folder, keep=keep, writes=writes))
            loaded = given.written(files)
        if on_ranks:
            check_ranks_agree(files)
        yield loaded


def check_ranks_agree(files: "RowFiles") -> None:
    """Under a launcher, end the job unless all ranks hold the same rows, and can see their files."""
    if files.paths and launched_identity():
        run_job(Job(f"{__name__}:_compare", {"paths": list(map(str, files.paths))}))


def _compare(ranks: "Ranks", paths: list[str]) -> None:
    names = ranks.post_to_all(" ".join(Path(path).name for path in paths))
    if others := [rank for rank, own in enumerate(names) if own != names[0]]:
        raise UserError(
            f"Rank {others[0]} has other rows in memory than rank 0. Give every rank all the rows, in the "
            "same order: dstrain shares them out itself. Seed any shuffle or sample."
        )
    if missing := [path for path in paths if not wait_for_path(Path(path))]:
        raise UserError(f"Rank {ranks.rank} cannot see {missing[0]}. Choose an output that all nodes share.")
