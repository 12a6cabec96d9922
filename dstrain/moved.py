"""The import paths and names of earlier releases. Each still leads to the same object as its new name.

Paths are relative to `dstrain`. The package's own code uses none of them.
"""

import inspect
import pkgutil
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import ModuleType
from typing import Any


def _each(old: str, new: str, modules: str) -> dict[str, str]:
    return {f"{old}.{module}": f"{new}.{module}" for module in modules.split()}


MOVED = {
    # A module that moved, and the modules that now hold its names.
    **_each("cluster", "distributed", "identity launch local mpi ranks signals slurm watchdog"),
    **_each("cluster", "scheduler", "preemption sbatch site"),
    **_each("engine", "checkpoint", "manifest shards writer"),
    **_each("jobs", "api", "bench doctor evaluate export generate load merge plan prepare"),
    **_each("jobs", "api", "report status submit train"),
    **_each("jobs", "inference", "model predictions replicas"),
    **_each("models", "models.adapters", "bottleneck lora swapping"),
    **_each("models", "models.attention", "mixing packing"),
    **_each("models", "models.hf", "architecture hub"),
    "data.packing": "data.bin_packing",
    "engine.twin": "engine.hvp",
    "jobs.add_expert": "api.experts",
    "jobs.preview": "api.preview preflight.preview",
    "jobs.route": "api.experts",
    "jobs.serving": "inference.experts",
    "jobs.train_experts": "api.train",
    "models.attention": "models.attention.packed",
    "models.learned": "methods.learned",
    "planning.verdict": "planning.result",
    "training.run_folder": "runs.folder runs.jsonl",
    "training.setup": "training.spec",
    # A class or a function that was renamed.
    "data.order:Order": "ExampleOrder",
    "engine.twin:Twin": "ShardedHvp",
    "experts.library:Base": "BaseRecord",
    "experts.library:EmbedderMark": "EmbedderRecord",
    "experts.library:Taken": "ExpertExists",
    "experts.outcome:Filled": "LibraryOutcome",
    "jobs.evaluate:Exam": "EvaluationSettings",
    "kernels.masking:Noise": "MaskSpec",
    "kernels.masking:twin": "eager",
    "methods.base:Stage": "MethodContext",
    "methods.base:Twin": "ShardedHvp",
    "training.run_folder:read_journal": "read_jsonl",
    "training.setup:Course": "RunSpec",
    "training.setup:plan_course": "build_run_spec",
    # A field of a class, or an argument of its methods, that was renamed.
    "api.prepare:Prepared.course": "spec",
    "methods.base:Method.stage": "context",
    "methods.base:MethodContext.twin": "hvp",
    "methods.bilevel.embedder:Embedder.dials": "outputs",
    "methods.bilevel.extractor:Extractor.dials": "outputs",
    "methods.bilevel.instruction:Instruction.dials": "outputs",
    "methods.bilevel.method:Bilevel.stage": "context",
    "methods.bilevel.outer:OuterStep.stage": "context",
}
_MODULES = {f"dstrain.{old.partition(':')[0]}" for old in MOVED} | {"dstrain.cluster", "dstrain.jobs"}


class OldNames(SourceFileLoader):
    """An import hook for the modules in `MOVED`. It runs the module's file, if any, then adds its rows."""

    @classmethod
    def find_spec(cls, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        spec.loader = cls(name, spec.origin or "")
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        own = self.name.removeprefix("dstrain.")
        for home in MOVED.get(own, "").split():
            names = vars(pkgutil.resolve_name(f"dstrain.{home}:"))
            vars(module).update({name: value for name, value in names.items() if name[0] != "_"})
        for row in filter(lambda row: row.startswith(f"{own}:"), MOVED):
            owner, _, old = row.partition(":")[2].rpartition(".")
            if owner:
                _keep_member(getattr(module, owner), old, MOVED[row])
            else:
                setattr(module, old, getattr(module, MOVED[row]))


def _keep_member(owner: type, old: str, new: str) -> None:
    if new in inspect.get_annotations(owner):
        setattr(owner, old, property(attrgetter(new)))
    for name, method in list(vars(owner).items()):
        if inspect.isfunction(method) and new in inspect.signature(method).parameters:
            setattr(owner, name, _with_old_keyword(method, old, new))


def _with_old_keyword(method: Callable[..., Any], old: str, new: str) -> Callable[..., Any]:
    @wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if old in keywords:
            keywords[new] = keywords.pop(old)
        return method(*arguments, **keywords)

    return call
