"""The limit on compressed data that is unpacked in one piece, before the rows in it can be measured."""

from dstrain.errors import UserError

MAX_BYTES = 200_000_000
MAX_RATIO = 100


def check_expansion(what: str, expanded: int, stored: int, advice: str) -> None:
    """Refuse `what` if its `stored` bytes expand both to very many, and far more than ordinary data does."""
    if expanded > max(MAX_BYTES, MAX_RATIO * stored):
        raise UserError(
            f"{what} expands to more than {MAX_BYTES:,} bytes and {MAX_RATIO} times its size, "
            f"which is the limit. {advice}"
        )
