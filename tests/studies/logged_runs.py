"""Write the folders of runs, sweeps and libraries with given logs, without training anything."""

import json

from dstrain.config.loading import dump_config, load_config
from dstrain.experts.library import Expert, Library, Manifest
from dstrain.models.hf.export_info import EXPORT_INFO, ExportInfo
from dstrain.runs.evaluations import Evaluation, write_evaluation
from dstrain.runs.folder import RunFolder
from dstrain.studies.sweeps.folder import SweepRun, add_runs


def write_run(path, losses, settings=None, validations=(), finished=True):
    run = RunFolder(path)
    run.create()
    values = {"output": str(path), "model": {"name": "base"}, "data": {"train": "/data/train.jsonl"}}
    run.config.write_text(dump_config(load_config(values, settings or {})))
    speed = {"tokens": 10, "tokens_per_s": 5.0}
    steps = [{"step": step, "loss": loss, **speed} for step, loss in enumerate(losses, 1)]
    start = {"step": 0, "ranks": 1, "device": "cpu", "time": "2026-01-01"}
    for file, lines in ((run.metrics, steps), (run.samples, validations), (run.starts, [start])):
        file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    if finished:
        run.model.mkdir()
        info = ExportInfo(method={}, max_length=8, step=len(losses), base_model="base", checkpoint=str(path))
        (run.model / EXPORT_INFO).write_text(info.model_dump_json())
    return path


def write_sweep(path, grid, seeds):
    """List a run for each of the settings in `grid` and each seed."""
    runs = [
        SweepRun(name=",".join(f"{k}={v}" for k, v in own.items()) + f"/seed-{seed}", settings=own, seed=seed)
        for seed in range(seeds)
        for own in grid
    ]
    return add_runs(path, runs)


def settings_of(run):
    return run.settings | {"train.seed": run.seed}


def write_library(path, losses, settings=None, unfinished=()):
    """`losses` has each expert's, or None for one that was copied in."""
    library = Library(path)
    library.create(
        Manifest(base={"name": "base", "fingerprint": "0"}, embedder={"name": "", "signature": []})
    )
    for name, own in losses.items():
        if own:
            write_run(
                library.run(name).path, own, {"experts.only": [name], **(settings or {})}, finished=False
            )
        if name not in unfinished:
            library.folder(name).mkdir(parents=True)
            expert = Expert(name=name, kind="lora", keys=1, examples=own and 100)
            (library.folder(name) / "expert.json").write_text(expert.model_dump_json())
    return path


def keep(folder, step, scores, data="/data/test.jsonl", **more):
    write_evaluation(folder, Evaluation(step=step, data=data, scores=scores, **more))
