"""The errors that dstrain reports in one message, without a traceback."""

import difflib
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class DstrainError(Exception):
    """A failure that needs no traceback, such as a full disk or a rank that died."""

    exit_code = 1


class UserError(DstrainError):
    """A mistake in the user's input. The message names the cause and the fix."""

    exit_code = 2


class Interrupted(KeyboardInterrupt):
    """A stop signal, where there is nothing to save. No `except Exception` swallows it."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.exit_code = 128 + number


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that names the closest of the known words, or all of them if none is close."""
    known = sorted(known)
    if closest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean '{closest[0]}'?"
    return f"Choose from: {', '.join(known)}."


def similar_path(missing: str | Path) -> str:
    """A space and a sentence that names the closest entry beside a missing path, or nothing."""
    path = Path(missing).expanduser()
    if path.exists():
        return ""
    beside = [other.name for other in path.parent.glob("*")]
    closest = difflib.get_close_matches(path.name, beside, n=1)
    return f" Did you mean '{Path(missing).with_name(closest[0])}'?" if closest else ""


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, for quoting in a message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def explaining_os_error(
    failure: str, kind: type[DstrainError] = DstrainError, advice: str = ""
) -> Iterator[None]:
    """Turn an `OSError` in the block into the message "`failure`: its cause. `advice`"."""
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {error.strerror or error}. {advice}".rstrip()) from None
