"""The errors that dstrain reports in one message, without a traceback."""

import difflib
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class DstrainError(Exception):
    """A failure that needs no traceback, such as a full disk or a rank that died."""

    exit_code = 1
    """The exit status of the `dstrain` command after this error."""


class UserError(DstrainError):
    """A mistake in the user's input, with a message that names the cause and the fix.

    Raise it from a method of your own to refuse a setting or a model without a traceback.

    Example:
        >>> try:
        ...     dstrain.train("my.yaml", ["train.step=100"])
        ... except dstrain.UserError as error:
        ...     print(error)
        Unknown setting 'train.step'. Did you mean 'steps'?
    """

    exit_code = 2
    """The exit status of the `dstrain` command after this error."""


class RankLost(DstrainError):
    """A rank was killed, hung or lost its node. The input is not at fault, so another try may succeed.

    A job script that wants to tell this from other failures chooses its exit status in `EXIT_CODE_VARIABLE`.
    """

    EXIT_CODE_VARIABLE = "DSTRAIN_LOST_RANK_EXIT_CODE"

    def __init__(self, message: str) -> None:
        super().__init__(message)
        if (chosen := os.environ.get(self.EXIT_CODE_VARIABLE, "")).isdecimal() and 2 < int(chosen) < 128:
            self.exit_code = int(chosen)


class Interrupted(KeyboardInterrupt):
    """A stop signal arrived at a point where there is nothing to save.

    The class is a `KeyboardInterrupt`, so that `except Exception` does not swallow it. Its `exit_code` is 128
    plus the signal's number.
    """

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.exit_code = 128 + number


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Suggest a correction for a misspelt word, as a sentence for an error message.

    Args:
        word: What the user wrote.
        known: The valid words.

    Returns:
        A sentence that names the closest valid word, or all of them if none is close.

    Example:
        >>> from dstrain.errors import did_you_mean
        >>> did_you_mean("cosin", ["cosine", "linear"])
        "Did you mean 'cosine'?"
    """
    known = sorted(known)
    if closest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean '{closest[0]}'?"
    return f"Choose from: {', '.join(known)}."


def similar_path(missing: str | Path) -> str:
    """Suggest the closest name in a missing path's folder: a sentence with a leading space, or ""."""
    path = Path(missing).expanduser()
    if path.exists():
        return ""
    beside = [other.name for other in path.parent.glob("*")]
    closest = difflib.get_close_matches(path.name, beside, n=1)
    return f" Did you mean '{Path(missing).with_name(closest[0])}'?" if closest else ""


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, or else its type's name, to quote in a message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def explaining_os_error(
    failure: str, kind: type[DstrainError] = DstrainError, advice: str = ""
) -> Iterator[None]:
    """Re-raise an `OSError` from the block as `kind`, with the message "{failure}: {cause}. {advice}"."""
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {error.strerror or error}. {advice}".rstrip()) from None
