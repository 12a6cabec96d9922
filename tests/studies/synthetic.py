"""Run folders and sweeps that have all that a comparison reads, but no weights."""

import json
from pathlib import Path

from dstrain.checkpoint.manifest import Manifest
from dstrain.config.loading import dump_config, load_config
from dstrain.models.hf.export_info import ExportInfo
from dstrain.runs.export_origin import checkpoint_fingerprint
from dstrain.runs.folder import RunFolder
from dstrain.runs.record import RunRecord
from dstrain.studies.sweeps.folder import add_runs
from dstrain.studies.sweeps.grid import plan_runs

STEPS = 4
BASE = {
    "model": {"name": "org/base"},
    "method": {"name": "sft"},
    "data": {"train": "/data/train.jsonl", "valid": "/data/valid.jsonl"},
}


def config_for(path, *overrides):
    return load_config(BASE | {"output": str(path)}, overrides)


def write_run(config, scores=None, step=STEPS, **recorded):
    """`recorded` has fields of the `RunRecord`. By default, fingerprints differ if the files' names do."""
    folder, values = RunFolder(Path(config.output)), config.model_dump(mode="json")
    folder.path.mkdir(parents=True)
    folder.marker.write_text('{"format_version": 1}')
    folder.config.write_text(dump_config(config))
    _write_lines(folder.metrics, [{"step": n, "loss": 9.0 - n} for n in range(1, step + 1)])
    if scores is not None:
        _write_lines(
            folder.samples, [{"step": 2, "valid_loss": 7.0}, {"step": step, **scores, "samples": []}]
        )
    data = values["data"]
    named = {"data": repr(data["train"]), "valid_data": repr(data["valid"]), "base": config.model.name}
    sizes = {"steps": STEPS, "batch_size": 64, "max_length": config.max_length or 512}
    record = RunRecord(
        config=values, precision="fp32", data_summary="", needs_base=False, **sizes, **named | recorded
    )
    manifest = Manifest(step=step, updates=step, ranks=1, shapes={}, files={}, run=record.model_dump())
    folder.checkpoint(step).mkdir(parents=True)
    manifest.write(folder.checkpoint(step))
    if step == STEPS:
        own = {"checkpoint": checkpoint_fingerprint(manifest), "base_fingerprint": record.base}
        info = ExportInfo(method={}, max_length=record.max_length, step=step, base_model="base", **own)
        folder.model.mkdir()
        (folder.model / "dstrain.json").write_text(info.model_dump_json())
    return folder.path


def write_sweep(path, vary, losses, *overrides):
    """`losses` has a list for each combination, with each seed's `valid_loss`, or ... if it has not begun."""
    planned = plan_runs(config_for(path, *overrides), vary, len(losses[0]))
    add_runs(path, [run for run, _ in planned])
    in_order = [loss for of_seed in zip(*losses, strict=True) for loss in of_seed]
    for (_, config), loss in zip(planned, in_order, strict=True):
        if loss is not ...:
            write_run(config, {"valid_loss": loss})
    return path


def _write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
