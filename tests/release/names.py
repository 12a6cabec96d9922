"""Describe what programs may rely on, and say where today's code breaks an earlier description."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import sys
import typing

import typer
from pydantic import BaseModel

import dstrain
from dstrain.cli import app
from dstrain.config.data import Source
from dstrain.config.schema import Config
from dstrain.methods.registry import BUILT_IN, method_class
from dstrain.moved import MOVED
from dstrain.scheduler.site import Site

PLUG_IN_MODULES = (
    "config.base", "config.data", "data.batches", "data.corpus", "data.example", "data.steps", "data.tokens",
    "distributed.ranks", "engine.hvp", "models.attention.packing", "models.hf.architecture",
)  # fmt: skip
REQUIRED = "required"


def describe():
    return {"python": python_names(), "commands": commands(), "config": config_keys()}


def breaks(released):
    """A line for each released name that would no longer work as it did."""
    for path, described in released["python"].items():
        try:
            value = pkgutil.resolve_name(path)
            yield from _python_breaks(path, _with_new_keywords(described, value), describe_object(value))
        except (ImportError, AttributeError):
            yield f"{path} is gone"
    for section, today in (("commands", commands()), ("config", config_keys())):
        for owner, options in released[section].items():
            now = today.get(owner)
            if now is None:
                yield f"{owner} is gone"
                continue
            yield from (
                f"{owner}: {key} is gone or changed" for key in options if now.get(key) != options[key]
            )
            yield from (f"{owner} now needs {key}" for key in now.keys() - options if now[key] == REQUIRED)


def python_names():
    """The public functions, the plug-in modules, and every type that their signatures lead to."""
    names = {f"dstrain:{name}": getattr(dstrain, name) for name in dstrain.__all__}
    offered = [importlib.import_module(f"dstrain.{module}") for module in PLUG_IN_MODULES]
    for module in [*_modules("api"), *_modules("methods"), *offered]:
        own = {n: v for n, v in vars(module).items() if callable(v) and v.__module__ == module.__name__}
        names |= {f"{module.__name__}:{name}": value for name, value in own.items() if name[0] != "_"}
    waiting = list(names.values())
    while waiting:
        for kind in _types_in_signatures(waiting.pop()):
            if (path := f"{kind.__module__}:{kind.__name__}") not in names:
                names[path] = kind
                waiting.append(kind)
    return {path: describe_object(value) for path, value in sorted(names.items())}


def describe_object(value):
    """Each member's parameters, or None for an attribute. The object's own call has the empty name."""
    if not inspect.isclass(value):
        return {"": _parameters(value)}
    members = dict.fromkeys(_attributes(value))
    members |= {name: _parameters(member) for name, member in _methods(value).items()}
    if inspect.isabstract(value):
        members["abstract"] = sorted(value.__abstractmethods__)
    return dict(sorted(members.items()))


def commands(command=None, words="dstrain"):
    command = command or typer.main.get_command(app)
    options, places = {}, iter(range(99))
    for option in command.params:
        is_flag = option.opts[0].startswith("-")
        for flag in [*option.opts, *option.secondary_opts] if is_flag else [f"argument {next(places)}"]:
            options[flag] = REQUIRED if option.required else _shown(option.default)
    found = {words: options}
    for name, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{words} {name}")
    return found


def config_keys():
    sections = {"config": Config, "source": Source, "site": Site}
    sections |= {f"method {name}": method_class(name).Settings for name in BUILT_IN}
    return {owner: dict(_keys(settings)) for owner, settings in sections.items()}


def _keys(settings, prefix=""):
    for name, field in settings.model_fields.items():
        sections = [kind for kind in _classes_in(field.annotation) if issubclass(kind, BaseModel)]
        is_section = isinstance(field.default, BaseModel)
        yield (
            prefix + name,
            REQUIRED if field.is_required() else "{}" if is_section else _shown(field.default),
        )
        for section in sections:
            yield from _keys(section, f"{prefix}{name}.")


def _with_new_keywords(released, value):
    """A renamed argument counts as the old one. `test_moved.py` checks that both keywords work."""
    owners = [f"{kind.__module__}:{kind.__name__}" for kind in getattr(value, "__mro__", ())]
    rows = [(*f"dstrain.{row}".rsplit(".", 1), new) for row, new in MOVED.items()]
    new = {old: new for owner, old, new in rows if owner in owners}
    return {
        member: listed and [new.get(name, name) for name in listed] for member, listed in released.items()
    }


def _python_breaks(path, released, today):
    for member, parameters in released.items():
        if member == "abstract":
            yield from (f"{path} now demands {name}" for name in set(today.get(member, ())) - set(parameters))
        elif member not in today:
            yield f"{path}.{member} is gone"
        elif parameters is not None and not _takes_the_same_calls(parameters, today[member]):
            yield f"{path}.{member} took {parameters}, and takes {today[member]}"


def _takes_the_same_calls(old, new):
    if new is None:
        return False
    positional = [parameter for parameter in old if not parameter.startswith(("*", "keyword "))]
    added = [parameter for parameter in new if parameter not in old]
    return (
        new[: len(positional)] == positional
        and set(old) <= set(new)
        and all("=" in parameter or parameter.startswith("*") for parameter in added)
    )


def _parameters(function):
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "keyword "}
    return [
        marks.get(p.kind.name, "") + p.name + ("" if p.default is p.empty else f"={_shown(p.default)}")
        for p in inspect.signature(function).parameters.values()
    ]


def _shown(value):
    return "{}" if isinstance(value, BaseModel) else re.sub(r" at 0x\w+", "", repr(value))


def _own_bases(kind):
    return [base for base in reversed(kind.__mro__) if base.__module__.startswith("dstrain.")]


def _methods(kind):
    members = {name: member for base in _own_bases(kind) for name, member in vars(base).items()}
    functions = {name: getattr(member, "__func__", member) for name, member in members.items()}
    if typing.Protocol in kind.__bases__:
        del functions["__init__"]
    return {
        name: function
        for name, function in functions.items()
        if inspect.isfunction(function) and (name[0] != "_" or name in ("__init__", "__new__", "__call__"))
    }


def _attributes(kind):
    names = []
    for base in _own_bases(kind):
        names += [*vars(base), *inspect.get_annotations(base)]
        if not dataclasses.is_dataclass(base) and (start := vars(base).get("__init__")):
            source = inspect.getsource(start)
            targets = re.findall(r"^ +((?:self\.\w+(?:, )?)+)(?::.*)? = ", source, re.M)
            names += re.findall(r"self\.(\w+)", " ".join(targets))
    return [name for name in names if name[0] != "_" and not name.startswith("model_")]


def _types_in_signatures(value):
    holders = [*_own_bases(value), *_methods(value).values()] if inspect.isclass(value) else [value]
    if inspect.isclass(value):
        holders += [member.fget for member in vars(value).values() if isinstance(member, property)]
    for holder in holders:
        for annotation in inspect.get_annotations(holder).values():
            if isinstance(annotation, str):
                annotation = getattr(sys.modules[holder.__module__], annotation, None)
            kinds = _classes_in(annotation)
            yield from (k for k in kinds if k.__module__.startswith("dstrain.") and k.__name__[0] != "_")


def _classes_in(annotation):
    if isinstance(annotation, list):
        return [kind for part in annotation for kind in _classes_in(part)]
    if typing.get_origin(annotation):
        return _classes_in(list(typing.get_args(annotation)))
    return [annotation] if inspect.isclass(annotation) else []


def _modules(package):
    root = importlib.import_module(f"dstrain.{package}")
    found = pkgutil.walk_packages(root.__path__, f"{root.__name__}.")
    return [importlib.import_module(module.name) for module in found]
