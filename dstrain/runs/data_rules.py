"""Fill in `data.truncation` and `data.order`: a run that has begun keeps its own."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dstrain.config.experts import LIBRARY_MARKER
from dstrain.config.schema import Config
from dstrain.errors import UserError
from dstrain.models.hf.export_info import read_export_info
from dstrain.runs.folder import RunFolder
from dstrain.runs.record import data_rules
from dstrain.runs.retention import latest_record

DEFAULTS = {"truncation": "keep_task", "order": "auto"}
"""The rules of a new run."""


def with_data_rules(config: Config) -> Config:
    """Return the config with the rules that it leaves unset: those of its `output`, or else the defaults."""
    if not (unset := [key for key in DEFAULTS if getattr(config.data, key) is None]):
        return config
    output = Path(config.output).expanduser()
    begun: list[Mapping[str, Any]] = []
    with suppress(OSError):  # a folder that cannot be read is refused later, with the cause
        if (output / LIBRARY_MARKER).is_file():
            begun = _of_experts(output, config.experts.only if config.experts else ())
        elif record := latest_record(RunFolder(output)):
            begun = [record.config["data"]]
    rules = {key: Counter(own[key] for own in begun or [DEFAULTS]).most_common(1)[0][0] for key in unset}
    return config.model_copy(update={"data": config.data.model_copy(update=rules)})


def _of_experts(library: Path, only: tuple[str, ...]) -> list[Mapping[str, Any]]:
    """Return the rules of the experts that were trained in a library, or of those among them in `only`.

    A library's data is tokenised once for all its experts, so a new expert follows the others.
    """
    rules: dict[str, Mapping[str, Any]] = {}
    for folder in sorted(library.glob("experts/[!.]*")):
        with suppress(UserError):  # damage matters only if the config asks for that expert
            info = read_export_info(folder)
            if info and info.training and "expert" in (data := info.training["data"]):
                rules[data["expert"]] = data_rules(data)
    for folder in sorted(library.glob("runs/[!.]*")):
        if (record := latest_record(RunFolder(folder))) and (experts := record.config.get("experts")):
            rules |= dict.fromkeys(experts["only"], record.config["data"])
    return [rules[name] for name in only if name in rules] or list(rules.values())
