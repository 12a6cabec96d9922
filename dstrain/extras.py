"""Checks for the optional dependencies, which pip installs as extras."""

import importlib.util

from dstrain.errors import UserError

_MODULES = {"lm-eval": "lm_eval", "report": "matplotlib", "retrieval": "sentence_transformers"}


def require(extra: str, feature: str) -> None:
    """Raise a `UserError` with the pip command unless the library behind an extra is installed.

    Args:
        extra: The name in `pip install 'dstrain[NAME]'`.
        feature: What needs the library, as the subject of the message, such as "Retrieval".
    """
    module = _MODULES.get(extra, extra)
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{feature} needs {module}. Install it with: pip install 'dstrain[{extra}]'")
