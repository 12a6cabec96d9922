"""Turn a config and the values to vary into the config of each run of a sweep."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from dstrain.config.loading import load_config
from dstrain.config.scalars import Unquoted, as_typed, read_word
from dstrain.config.schema import Config
from dstrain.config.yaml_text import dump_yaml, parse_yaml, plain_copy
from dstrain.errors import UserError
from dstrain.studies.sweeps.folder import SweepRun

MAX_RUNS = 1000
Vary = Iterable[str] | Mapping[str, Any]
"""Words such as `"train.lr=1e-4,3e-4"`, or a dict such as `{"train.lr": [1e-4, 3e-4]}`."""

_SEED = "train.seed"


class PlannedRun(NamedTuple):
    """A run of a sweep, and its whole config, with absolute paths."""

    run: SweepRun
    config: Config


def plan_runs(base: Config, vary: Vary, seeds: int) -> list[PlannedRun]:
    """Return a run for each combination and seed. All combinations come before any gets its next seed."""
    axes = _axes(vary)
    if _SEED in axes and seeds > 1:
        raise UserError(f"Give either --seeds or --vary {_SEED}, not both.")
    if (count := seeds * math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise UserError(f"That is {count:,} runs, and a sweep may have {MAX_RUNS:,}. Vary fewer values.")
    seed_values = axes.pop(_SEED, range(base.train.seed, base.train.seed + seeds))
    planned: dict[str, PlannedRun] = {}
    for seed, *values in itertools.product(seed_values, *axes.values()):
        run, config = _planned(base, dict(zip(axes, values, strict=True)), seed)
        if run.name in planned:
            raise UserError(f"--vary has a value twice, so two runs would be {run.name}.")
        planned[run.name] = PlannedRun(run, config)
    return list(planned.values())


def _axes(vary: Vary) -> dict[str, list[Any]]:
    given = plain_copy(vary, "vary").items() if isinstance(vary, Mapping) else map(_parse_axis, vary)
    axes: dict[str, list[Any]] = {}
    for key, values in given:
        if not (isinstance(values, list | range) and values):
            raise UserError(f"vary needs a list of values for {key}.")
        if key == "output":
            raise UserError("A sweep puts each run in a folder below `output`, so that key cannot vary.")
        if key in axes:
            raise UserError(f"--vary names {key} twice. Give all its values at once, as {key}=a,b.")
        axes[key] = list(values[: MAX_RUNS + 1])
    for outer, inner in itertools.permutations([*axes, *[_SEED] * (_SEED not in axes)], 2):
        if inner.startswith(f"{outer}."):
            raise UserError(f"Each value of {outer} would replace {inner}. Vary the keys in {outer} instead.")
    return axes


def _parse_axis(word: str) -> tuple[str, list[Any]]:
    key, _, text = word.partition("=")
    if key and re.search(r"""(^|,) *["'[{]""", text):
        return key, parse_yaml(f"[{text}]", f"The list of values of {key}")
    words = [each.strip() for each in text.split(",")]
    if not (key and all(words)):
        raise UserError(f"'{word}' is not a key and its values, such as train.lr=1e-4,3e-4.")
    return key, list(map(read_word, words))


def _planned(base: Config, given: dict[str, Any], seed: Any) -> PlannedRun:
    config = load_config(base, [f"{key}={dump_yaml(value)}" for key, value in {**given, _SEED: seed}.items()])
    values = config.model_dump(mode="json")
    settings = {key: _as_validated(values, key, value) for key, value in given.items()}
    folder = ",".join(f"{_file_name(key, 60)}={_file_name(value, 40)}" for key, value in settings.items())
    name = Path(_file_name(folder, 200), f"seed-{config.train.seed}")
    config = config.model_copy(update={"output": str(base.output / name)}).anchored()
    return PlannedRun(SweepRun(name=str(name), settings=settings, seed=config.train.seed), config)


def _as_validated(values: Any, key: str, given: Any) -> Any:
    """Return a scalar as the config took it, so that 1e-4 and 0.0001 name the same run."""
    if isinstance(given, dict | list):  # the config's copy has every default, and a release may add more
        return given
    for part in key.split("."):
        values = values.get(part, given) if isinstance(values, dict) else given
    return word.value if isinstance(word := as_typed(values), Unquoted) else word


def _file_name(value: Any, longest: int) -> str:
    """Spell a value in characters that no shell or glob acts on, with a digest if any of it is lost."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    plain = re.sub(r"[^A-Za-z0-9._+=,-]+", "_", text)
    if plain == text and len(text) <= longest:
        return text
    digest = xxhash.xxh3_64_hexdigest(text.encode(errors="surrogatepass"))[:8]
    return f"{plain.strip('_')[9 - longest :].lstrip('.-')}-{digest}"
