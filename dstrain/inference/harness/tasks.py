"""Find and load the harness's tasks, and refuse those that cannot run, before any weights load."""

import difflib
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import yaml
from lm_eval.tasks import TaskManager

from dstrain.errors import UserError, first_line, similar_path
from dstrain.inference.harness.settings import HarnessSettings

log = logging.getLogger(__name__)

Spec = str | Mapping[str, Any]


def load_tasks(settings: HarnessSettings) -> dict[str, Any]:
    """Return the `tasks` and `groups` by name, as `lm_eval.evaluate` takes them, with their data loaded."""
    manager = _manager(settings)
    specs = [spec for wanted in settings.tasks for spec in _matching(wanted, manager, settings)]
    specs = [spec for place, spec in enumerate(specs) if spec not in specs[:place]]
    # Some of these tasks run code as soon as they load, so their configs decide first.
    _check_safe((name for name, config in _reached(specs, manager) if config.get("unsafe_code")), settings)
    # `datasets` reports each load to a server, even of a local file, and waits for it on an offline node.
    reports, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, False
    try:
        loaded = manager.load(specs)
    except Exception as error:  # a task may run any code of its own
        raise UserError(f"The harness cannot load {_names(specs)}: {described(error)}") from None
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = reports
    tasks = loaded["tasks"]
    _check_safe((name for name, task in tasks.items() if getattr(task, "UNSAFE_CODE", False)), settings)
    for name, task in tasks.items():
        if getattr(task, "MULTIMODAL", False):
            raise UserError(f"The task {name} has images or audio, and dstrain's models read only text.")
        _set_shots(name, task, settings)
    return loaded


def described(error: Exception) -> str:
    """Quote an error from a task. Its type is often the better half of it."""
    return f"{type(error).__name__}: {first_line(error)}"


def _manager(settings: HarnessSettings) -> TaskManager:
    """Index the user's tasks, and only if they are not enough the harness's own, which takes seconds."""
    folder = settings.include_path and settings.include_path.expanduser()
    if folder and not folder.is_dir():
        raise UserError(f"--include-path is {folder}, which is not a folder.{similar_path(folder)}")
    own = TaskManager(include_path=folder, include_defaults=False)
    if all(config for _, config in _reached(settings.tasks, own)):
        return own
    return TaskManager(include_path=folder)


def _reached(specs: Iterable[Spec], manager: TaskManager) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the name and config of each task and group that `specs` lead to. An unknown one's is empty."""
    for spec in specs:
        if not isinstance(spec, str):
            config = spec
        elif (entry := manager.task_index.get(spec)) and entry.cfg is None:  # a tag
            yield from _reached(sorted(entry.tags), manager)
            continue
        else:
            config = entry.cfg if entry else {}
        yield _names([spec]), config
        for member in config["task"] if isinstance(config.get("task"), list) else ():
            # A member that is a dict may change the settings of a task that has its own file.
            yield from _reached([member] if isinstance(member, str) else [member, _names([member])], manager)


def _matching(spec: Spec, manager: TaskManager, settings: HarnessSettings) -> list[Spec]:
    if not isinstance(spec, str) or spec in manager.task_index or Path(spec).expanduser().is_file():
        return [spec]
    if matches := manager.match_tasks([spec]):
        return matches
    if spec.endswith((".yaml", ".yml")):
        raise UserError(f"The task file {spec} does not exist.{similar_path(spec)}")
    _check_syntax(settings.include_path)  # the harness skips a broken file in silence
    closest = difflib.get_close_matches(spec, manager.all_tasks, n=1)
    advice = f"Did you mean '{closest[0]}'?" if closest else "`lm_eval ls tasks` lists the harness's own."
    raise UserError(f"There is no task '{spec}'. {advice}")


def _check_syntax(folder: Path | None) -> None:
    for path in sorted(folder.expanduser().rglob("*.yaml")) if folder else ():
        try:
            yaml.compose(path.read_bytes(), yaml.SafeLoader)
        except (OSError, yaml.YAMLError) as error:
            log.warning(f"{path} is left out, since it cannot be read: {' '.join(str(error).split())}")


def _check_safe(unsafe: Iterable[str], settings: HarnessSettings) -> None:
    if not settings.confirm_run_unsafe_code and (name := next(iter(unsafe), None)):
        raise UserError(
            f"The task {name} runs the code that the model writes, with your rights and no sandbox. "
            "To allow that, pass --confirm-run-unsafe-code."
        )


def _set_shots(name: str, task: Any, settings: HarnessSettings) -> None:
    """As in the harness, a task whose config says 0 takes no shots."""
    own, wanted = task.get_config("num_fewshot"), settings.num_fewshot
    if own == 0 and wanted:
        log.warning(f"The task {name} sets num_fewshot to 0, so it gets no few-shot examples.")
    task.set_config(key="num_fewshot", value=(own or 0) if own == 0 or wanted is None else wanted)
    task.set_fewshot_seed(seed=settings.fewshot_seed)


def _names(specs: Iterable[Spec]) -> str:
    return ", ".join(
        one if isinstance(one, str) else str(one.get("group") or one.get("task")) for one in specs
    )
