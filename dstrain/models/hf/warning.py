"""Warn once about a model, although a command opens its files several times."""

import logging
from functools import cache


@cache
def warn_once(log: logging.Logger, message: str) -> None:
    """Log `message` as a warning, unless this process has done so already."""
    log.warning(message)
