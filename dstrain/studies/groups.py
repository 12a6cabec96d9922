"""Group runs by the settings that differ, so that the runs of a group differ only in their seeds.

`group_runs(find_runs(arguments))` is the whole way from a command line. It imports torch only for the
defaults of a method whose runs were written by different releases.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

from dstrain.config.loading import dotted
from dstrain.errors import UserError
from dstrain.studies.labels import canonical, short_values
from dstrain.studies.runs import Run, find_runs

__all__ = ["Group", "Grouping", "Run", "find_runs", "group_runs"]

_WITHOUT_EFFECT = (
    *("output", "deepspeed", "checkpoint", "validation", "logging"),
    *("data.valid", "data.order", "data.cache_dir", "data.workers"),
    *("train.compile", "train.gradient_checkpointing", "train.max_skipped_steps", "train.micro_batch_tokens"),
    *("train.reduce_in_fp32", "train.stop_after", "train.timeout_minutes"),
)
"""Keys and sections that change the trained model no more than rounding or another seed does."""
_JUDGED_BY = {
    "data.train": "data.train",
    "data.truncation": "data.train",
    "data.max_length": "data.max_length",
    "model.name": "model.name",
    "model.revision": "model.name",
    "train.precision": "train.precision",
}
"""Keys whose values count as equal if this entry of `Run.effects` is, as for a file that has moved."""
_VERSIONS = {
    "base version": ("model.name", ("model.name", "model.revision"), "base weights"),
    "data version": ("data.train", ("data", "method", "model", "experts", "kind"), "training data"),
}
"""For each made-up key that tells such runs apart: a fingerprint, the keys that decide it, and its name."""
_FIRST_KEYS = ("kind", "method.name", "model.name", "model.adapter.kind", "data.train")
"""Where keys change together, these name the difference."""
FOLLOWS = "train.seed"
"""The value of `data.seed` in runs where it follows that seed."""


@dataclass(frozen=True)
class Group:
    """Finished runs that differ only in their seeds, or one model that has no seed."""

    runs: list[Run]
    """No two have the same seed."""
    settings: dict[str, Any]
    """All the settings that affect the result, by dotted key, without the seed."""
    labels: dict[str, str]
    """A short text for each of `Grouping.keys` that the group has."""

    @property
    def name(self) -> str:
        """Where the runs came from: the sweep or the run as given, and how many others there are."""
        first, *others = dict.fromkeys(run.sweep or run.name for run in self.runs)
        return f"{first} (+{len(others)})" if others else first

    @property
    def label(self) -> str:
        """A text that tells the group from the others, such as `train.lr=0.0003`."""
        return ", ".join(f"{key}={text}" for key, text in self.labels.items()) or self.name


@dataclass(frozen=True)
class Grouping:
    """Groups in the order of the arguments, and what a reader must know about them."""

    groups: list[Group]
    keys: list[str]
    """The keys that a sweep varied, and as few others as tell the groups apart."""
    also_differing: list[str]
    """The keys that differ too, but only together with `keys`."""
    left_out: dict[str, str]
    """The reason for each run, by name, that is in no group."""
    notes: list[str]
    """Sentences about differences that the settings do not show."""


def group_runs(runs: Sequence[Run]) -> Grouping:
    """Group the finished runs. Those that are unfinished, or repeat a seed, are left out with a reason."""
    left_out = {run.name: run.problem for run in runs if run.problem}
    varied = list(dict.fromkeys(key for run in runs for key in run.varied))
    originals = {run.name: run for run in runs}
    alike = _with_method_defaults([run for run in runs if run.finished])
    alike = _with_following_seeds(_with_equal_effects([_essential(run, varied) for run in alike], varied))
    left_out |= _lacking_experts(alike)
    alike, notes = _with_versions([run for run in alike if run.name not in left_out])
    groups = []
    for members in _split(alike, _identity):
        by_seed: dict[int | None, Run] = {}
        for run in members:
            if (first := by_seed.setdefault(run.seed, run)) is not run:
                left_out[run.name] = f"has the same settings and seed as {first.name}"
        kept = [originals[run.name] for run in by_seed.values()]
        groups.append(Group(kept, _without(members[0].settings, "train.seed"), {}))
    keys, others = _differing_keys([group.settings for group in groups if group.settings], varied)
    for key in keys:
        having = [group for group in groups if key in group.settings]
        for group, text in zip(having, short_values(key, [g.settings[key] for g in having]), strict=True):
            group.labels[key] = text
    if any(len(_by_effect(group.runs, "data.train")) > 1 for group in groups):
        notes.append("data.seed follows train.seed, and each seed was trained on other rows.")
    return Grouping(groups, keys, others, left_out, notes)


def section(settings: dict[str, Any], *sections: str) -> dict[str, Any]:
    """Return the settings whose dotted keys are among `sections`, or below one."""
    return {key: value for key, value in settings.items() if _is_within(key, sections)}


def _with_method_defaults(runs: list[Run]) -> list[Run]:
    """Fill in the keys of a built-in method that only some of its runs have."""
    filled = {}
    for same in _split(runs, lambda run: run.settings.get("method.name")):
        name, own = same[0].settings.get("method.name"), [section(run.settings, "method") for run in same]
        if name and ":" not in name and any(one.keys() != own[0].keys() for one in own):
            from dstrain.methods.registry import method_class

            with suppress(UserError):
                defaults = dict(dotted(method_class(name).Settings().model_dump(mode="json"), "method."))
                if "method.names_roles" in defaults:  # runs from before that key were trained without them
                    defaults["method.names_roles"] = False
                wanted = {key: defaults[key] for one in own for key in one if key in defaults}
                filled |= {run.name: replace(run, settings=wanted | run.settings) for run in same}
    return [filled.get(run.name, run) for run in runs]


def _essential(run: Run, varied: Sequence[str]) -> Run:
    """Keep the settings that can change the result, and those that the user set out to compare."""
    settings = {
        key: value
        for key, value in run.settings.items()
        if _is_within(key, varied) or not _is_within(key, _WITHOUT_EFFECT)
    }
    return replace(run, settings=settings and {"kind": run.kind} | settings)


def _with_equal_effects(runs: list[Run], varied: Sequence[str]) -> list[Run]:
    """Give the settings that had the same effect the same value, which is the first run's."""
    first: dict[tuple[str, Any], Any] = {}

    def settled(run: Run, key: str, value: Any) -> Any:
        effect = None if key in varied else run.effects.get(_JUDGED_BY.get(key, ""))
        return value if effect is None else first.setdefault((key, effect), value)

    return [replace(r, settings={k: settled(r, k, value) for k, value in r.settings.items()}) for r in runs]


def _with_following_seeds(runs: list[Run]) -> list[Run]:
    """Mark `data.seed` as following `train.seed` where several runs show that it does."""
    series = _split(runs, lambda run: (run.sweep, _identity(run, "data.seed")))
    equal = [own for own in series if all(run.seed == run.settings.get("data.seed", -1) for run in own)]
    if not any(len({run.seed for run in own}) > 1 for own in equal):
        return runs
    names = {run.name for own in equal for run in own}
    return [_with(run, "data.seed", FOLLOWS) if run.name in names else run for run in runs]


def _lacking_experts(runs: list[Run]) -> dict[str, str]:
    """Find the libraries that stopped between two experts, which only a fuller one of their group shows."""
    return {
        run.name: f"has {len(run.experts)} of the {len(other.experts)} experts of {other.name}"
        for same in _split(runs, _identity)
        for run, other in permutations(same, 2)
        if run.experts < other.experts
    }


def _with_versions(runs: list[Run]) -> tuple[list[Run], list[str]]:
    """Number the fingerprints of runs that should have had the same one, as after an edit of their data."""
    notes = []
    for key, (effect, deciding, noun) in _VERSIONS.items():
        versions = {}
        for same in _expecting_the_same(runs, deciding):
            kinds = _by_effect(same, effect)
            if len(kinds) > 1:
                versions |= {run.name: number for number, own in enumerate(kinds, 1) for run in own}
                notes.append(
                    f"The runs {kinds[0][0].name} and {kinds[1][0].name} name the same {noun}, but the "
                    f"fingerprints differ. The {key} tells such runs apart."
                )
        if versions:
            runs = [_with(run, key, versions.get(run.name, 1)) if run.settings else run for run in runs]
    return runs, notes


def _expecting_the_same(runs: list[Run], deciding: Sequence[str]) -> list[list[Run]]:
    def causes(run: Run) -> str:
        settings = section(run.settings, *deciding)
        return canonical([settings, run.seed if settings.get("data.seed") == FOLLOWS else None])

    return _split(runs, causes)


def _by_effect(runs: list[Run], key: str) -> list[list[Run]]:
    return _split([run for run in runs if key in run.effects], lambda run: run.effects[key])


def _differing_keys(each: list[dict[str, Any]], varied: Sequence[str]) -> tuple[list[str], list[str]]:
    """Choose the keys that label groups with the settings `each`, and list the others that differ."""
    present = dict.fromkeys(key for settings in each for key in settings)
    leading = [*_FIRST_KEYS[:2], *varied, *(key for key in present if _is_within(key, varied)), *_FIRST_KEYS]
    keys: list[str] = []
    others = []

    def count(chosen: list[str]) -> int:
        return len({canonical(section(settings, *chosen)) for settings in each})

    for key in filter(present.__contains__, dict.fromkeys([*leading, *present])):
        differs = len({canonical(settings[key]) for settings in each if key in settings}) > 1
        if count([*keys, key]) > count(keys) or (differs and key in varied):
            keys.append(key)
        elif differs:
            others.append(key)
    return keys, others


def _identity(run: Run, *ignored: str) -> str:
    """Name the run's group. What has no seed is a group of its own."""
    return canonical([_without(run.settings, "train.seed", *ignored), run.name if run.seed is None else None])


def _split(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())


def _with(run: Run, key: str, value: Any) -> Run:
    return replace(run, settings=run.settings | {key: value})


def _is_within(key: str, sections: Iterable[str]) -> bool:
    """Whether a dotted key is one of `sections`, or below one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _without(settings: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
