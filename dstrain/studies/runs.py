"""Find the runs that a command's arguments name, and read what each was trained with. This needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from dstrain.config.adapter import OWN_KEYS
from dstrain.config.loading import dotted, read_yaml
from dstrain.config.scalars import as_typed
from dstrain.config.schema import Config
from dstrain.errors import UserError, similar_path
from dstrain.experts.library import Library, library_at
from dstrain.models.hf.export_info import read_export_info
from dstrain.runs.folder import RunFolder
from dstrain.runs.retention import latest_record
from dstrain.runs.status import read_status
from dstrain.studies.sweeps.folder import SweepFolder, SweepRun, find_sweep

_NOT_BEGUN = "has not begun"


@dataclass(frozen=True)
class Run:
    """A run, a library of experts, or a model that has neither."""

    name: str
    """The argument as given, and for a run of a sweep its path from there."""
    folder: Path
    """The absolute path. For a model on the Hub, nothing is there."""
    kind: Literal["run", "library", "model"] = "run"
    settings: dict[str, Any] = field(default_factory=dict)
    """The whole config by dotted key, with its defaults. A library's are those that its experts share."""
    problem: str | None = None
    """Why the run does not count as finished, as words to follow its name."""
    effects: dict[str, Any] = field(default_factory=dict)
    """What some settings came to, by their keys, where that is known: `data.train`, `data.valid` and
    `model.name` as fingerprints, `data.max_length` and `train.precision`."""
    experts: frozenset[str] = frozenset()
    """The names of a library's finished experts."""
    step: int | None = None
    """The step of a run's export."""
    sweep: str | None = None
    """The sweep that the run was found in, as given."""
    varied: tuple[str, ...] = ()
    """The keys that this sweep varies."""

    @property
    def seed(self) -> int | None:
        return self.settings.get("train.seed")

    @property
    def finished(self) -> bool:
        return self.problem is None


def find_runs(arguments: Sequence[str | Path], *, models: bool = False) -> list[Run]:
    """Return the runs, finished or not, that `arguments` name: run folders, libraries and sweeps of either.

    The folder of one combination in a sweep stands for its seeds. A run that is named twice comes once.
    With `models`, any other argument is taken for a model's name.
    """
    runs: dict[Path, Run] = {}
    for argument in arguments:
        for run in _runs_at(str(argument), models):
            if run.sweep or run.folder not in runs:
                runs[run.folder] = run
    return list(runs.values())


def not_a_run(name: str, advice: str = "") -> UserError:
    """Return, for the caller to raise, the error for an argument that names no run."""
    hint = similar_path(name) or f" {advice}"
    return UserError(f"{name} is not the folder of a run, a sweep or a library.{hint}".rstrip())


def _runs_at(name: str, models: bool) -> list[Run]:
    path = Path(name).expanduser().resolve()
    if alone := _read(str(Path(name)), path):
        return [alone]
    if path.is_dir() and (sweep := find_sweep(path) or find_sweep(path.parent)):
        varied = tuple(dict.fromkeys(key for run in sweep.runs for key in run.settings))
        within = [run for run in sweep.runs if sweep.folder(run).is_relative_to(path)]
        combinations = [run.settings for run in within]
        within.sort(key=lambda run: combinations.index(run.settings))  # or a missing seed would move its row
        found = [_read_in(sweep, run, str(name / sweep.folder(run).relative_to(path))) for run in within]
        if found or sweep.path == path:
            return [replace(run, sweep=str(Path(name)), varied=varied) for run in found]
    if not models:
        raise not_a_run(name)
    return [Run(name, path, "model")]


def _read_in(sweep: SweepFolder, listed: SweepRun, name: str) -> Run:
    """Read a run of a sweep. One that is damaged does not keep the others from being compared."""
    path, attempt = sweep.folder(listed).resolve(), sweep.attempt(listed)
    try:
        run = _read(name, path) or Run(name, path, problem=_NOT_BEGUN)
    except UserError as error:
        return Run(name, path, problem=f"cannot be read: {error}".rstrip("."))
    if run.kind == "library":  # its folder does not tell which experts were wanted
        only = {key: value for key, value in listed.settings.items() if key == "experts.only"}
        problem = run.problem or (None if attempt.finished else "does not have all its experts yet")
        run = replace(run, settings=run.settings | only, problem=problem)
    return replace(run, problem="failed") if run.problem and attempt.error else run


def _read(name: str, path: Path) -> Run | None:
    if (library := library_at(path)).exists():
        return _read_library(name, library)
    if (folder := RunFolder(path)).is_run():
        return _read_run(name, folder) if folder.config.exists() else Run(name, path, problem=_NOT_BEGUN)
    return None


def _read_run(name: str, folder: RunFolder) -> Run:
    status, export = read_status(folder, verify=False), read_export_info(folder.model)
    record, problem = dict(latest_record(folder) or {}), None
    if status.state == "running":
        problem = "is still training"
    elif status.state != "finished" or (export and export.step < status.step):
        problem = f"stopped at step {status.step}" + (f" of {status.steps}" if status.steps else "")
    effects = {
        "data.train": record.get("data"),
        "data.valid": record.get("valid_data"),
        "data.max_length": record.get("max_length", export and export.max_length),
        "model.name": record.get("base", export and export.base_fingerprint),
        "train.precision": record.get("precision"),
    }
    known = {key: effect for key, effect in effects.items() if effect}
    return Run(
        name, folder.path, "run", _settings(folder), problem, known, step=export.step if export else None
    )


def _read_library(name: str, library: Library) -> Run:
    experts = library.experts()
    folders = [library.run(expert.name) for expert in experts]
    each = [_settings(folder) for folder in folders if folder.config.exists()]
    settings = {}
    for key in dict.fromkeys(key for own in each for key in own if key not in ("output", "experts.only")):
        first = each[0].get(key)
        if all(own.get(key) == first for own in each):
            settings[key] = first
        elif key != "train.seed":
            settings[key] = "(mixed)"
    problem = None if experts else "has no expert yet"
    if unfinished := library.unfinished():
        problem = f"has not finished the expert {unfinished[0]!r}"
    effects = {
        "data.train": tuple((expert.name, expert.data) for expert in experts),
        "model.name": library.manifest.base.fingerprint,
    }
    names = frozenset(expert.name for expert in experts)
    return Run(name, library.path, "library", settings, problem, effects, names)


def _settings(folder: RunFolder) -> dict[str, Any]:
    """Read a run's config into one form, however it was written and by whichever release."""
    try:
        config = Config.parse(read_yaml(folder.config))
    except UserError as error:
        raise UserError(f"{folder.config} is damaged, or from a newer dstrain. {error}") from None
    values = as_typed(config.model_dump(mode="json"))
    train, adapter = values["train"], values["model"].pop("adapter")
    train["batch_size"] = config.train.examples_per_step
    if train["steps"] is None and train["epochs"] is None:
        train["epochs"] = 1.0
    if train["warmup_steps"] is None and train["warmup_ratio"] is None:
        train["warmup_ratio"] = 0.01
    values["data"]["truncation"] = config.data.truncation or "prompt_start"  # that of release 0.1
    values["model"]["adapter"] = own = {"kind": adapter and adapter["kind"]}
    if adapter:
        own |= {key: value for key, value in adapter.items() if key in OWN_KEYS[adapter["kind"]]}
        own |= {"alpha": None} if adapter["alpha"] == adapter["rank"] else {}
    return {key: value for key, value in dotted(values) if value != {} and key != "experts"}
