"""Train diffusion language models and instruction-tuned models on DeepSpeed ZeRO-3.

Each public function does what the command of the same name does. docs/python.md is the reference.

Example:
    >>> outcome = dstrain.train("my.yaml")
    >>> dstrain.load(outcome.model).generate(["Hund und Katze"])
    ['dog and cat']
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from dstrain.errors import DstrainError, UserError
from dstrain.moved import OldNames

if TYPE_CHECKING:
    from dstrain.api.bench import bench
    from dstrain.api.compare import compare
    from dstrain.api.evaluate import evaluate
    from dstrain.api.experts import add_expert, route
    from dstrain.api.export import export
    from dstrain.api.generate import generate
    from dstrain.api.lm_eval import lm_eval
    from dstrain.api.load import load
    from dstrain.api.merge import merge
    from dstrain.api.plan import plan
    from dstrain.api.report import report
    from dstrain.api.status import status
    from dstrain.api.sweep import sweep
    from dstrain.api.train import train, train_experts

__all__ = [
    "DstrainError", "UserError", "add_expert", "bench", "compare", "evaluate", "export", "generate",
    "lm_eval", "load", "merge", "plan", "report", "route", "status", "sweep", "train", "train_experts",
]  # fmt: skip

__version__ = "0.2.0.dev0"

sys.meta_path.insert(0, OldNames)


def __getattr__(name: str) -> Any:
    """Import a function at its first use, so that `import dstrain` does not wait for PyTorch."""
    if name in __all__:
        module = {"add_expert": "experts", "route": "experts", "train_experts": "train"}.get(name, name)
        return getattr(importlib.import_module(f"dstrain.api.{module}"), name)
    raise AttributeError(f"module 'dstrain' has no attribute '{name}'")
