"""Compare a library's expert with the one that a config would train now."""

from dstrain.config.schema import ModelConfig, TrainConfig
from dstrain.errors import UserError
from dstrain.experts.library import Library
from dstrain.models.hf.export_info import read_export_info
from dstrain.runs.record import RunRecord, data_rules
from dstrain.training.spec import RunSpec

_MOST_NAMED = 5


def weight_changes(library: Library, name: str, spec: RunSpec) -> list[str]:
    """Describe, a line each, why the weights of the trained expert `name` are not those that `spec` gives.

    It goes by what lies beside the weights, since the run folder may already hold the expert's successor.
    """
    expert, info = library.expert(name), read_export_info(library.folder(name))
    if not (info and info.training):
        return ["its dstrain.json, which says how it was trained, is missing"]
    model = ModelConfig.parse({"name": info.base_model, **info.training["model"]})
    train = TrainConfig.parse(info.training["train"])
    if spec.config.train.precision == "auto":  # an export records what `auto` came to
        train = train.model_copy(update={"precision": "auto"})
    wanted = spec.record(train.precision, base=None, needs_base=False)
    sections = {"model": model.model_dump(mode="json"), "train": train.model_dump(mode="json")}
    sections["data"] = wanted.config["data"] | data_rules(info.training["data"])
    made = {
        "config": wanted.config | sections | {"method": info.method},
        "steps": info.step,
        "batch_size": train.examples_per_step,
        "max_length": info.max_length,
        "data": expert.data,
        "data_summary": info.training["data"]["size"],
    }
    return record_changes(wanted.model_copy(update=made), wanted)


def record_changes(made: RunRecord, wanted: RunRecord) -> list[str]:
    """Describe the changes as for a run that resumes. For finished weights, more steps are a change too."""
    before, after = (record.config["model"].get("adapter") for record in (made, wanted))
    if bool(before) != bool(after):
        return [f"model.adapter: {before and before['kind']} -> {after and after['kind']}"]
    longer = [f"train.steps: {made.steps} -> {wanted.steps}"] if wanted.steps > made.steps else []
    return wanted.changes_since(made) + longer


def stale_error(library: Library, stale: dict[str, list[str]]) -> UserError:
    """Return, for the caller to raise, the error that refuses experts with the changes in `stale`."""
    (first, changes), *others = stale.items()
    listed = "".join(f"\n  {change}" for change in changes)
    named = ", ".join(repr(name) for name, _ in others[:_MOST_NAMED]) + ", ..." * (len(others) > _MOST_NAMED)
    rest = f"\nAlso out of date ({len(others)}): {named}." if others else ""
    return UserError(
        f"The expert {first!r} in {library.path} is not what this config gives:{listed}{rest}\n"
        "Pass --accept-changes to make them again, name the others in experts.only to keep them, "
        "or choose another output."
    )
