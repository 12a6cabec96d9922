"""Publish a folder of the token cache. It appears by one rename and never changes, so builders may race."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dstrain.data.cache.arrays import DAMAGE_MARK
from dstrain.errors import UserError
from dstrain.storage.atomic import discard, sync


def publish(draft: Path, folder: Path, durable: bool) -> None:
    """Rename `draft` to `folder`, unless another builder got there first. It replaces a damaged one.

    Without `durable`, a power cut may leave it damaged, which its checksums then show.
    """
    for path in [*draft.iterdir(), draft] if durable else ():
        sync(path)
    if (folder / DAMAGE_MARK).exists():
        with suppress(FileNotFoundError):
            discard(folder)
    try:
        draft.rename(folder)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
            raise


@contextmanager
def writing_cache(cache: Path) -> Iterator[None]:
    """Explain an `OSError` from the block as a cache that cannot be written."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"The token cache {cache} cannot be written: {error.strerror}. "
            "Set data.cache_dir or DSTRAIN_CACHE to a folder with room that you may write to."
        ) from None
