"""The libraries that only some features need."""

import importlib.util

from dstrain.errors import UserError


def require(extra: str, feature: str) -> None:
    module = {"report": "matplotlib", "retrieval": "sentence_transformers"}.get(extra, extra)
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{feature} needs {module}. Install it with: pip install 'dstrain[{extra}]'")
