"""Have a release write what every later one is held to: its names, its losses and its files.

    PYTHONPATH=RELEASE_CHECKOUT python tests/release/record.py tests/release/COMMIT

The models are tiny and random, and the rows synthetic. Once the folder exists and has a `plug_in.py`, the
same command, with that folder on PYTHONPATH too, records the plug-ins' curves.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path("/tmp/dstrain-release")
"""Where the files are made. Runs and adapters record their places, so this is fixed."""
STEPS, SAVED_STEP = 6, 3
PROMPTS = ["eins zwei drei", "Hund und Katze"]
SHORT = {"decoding": {"max_new_tokens": 4}}
BILEVEL = {"name": "bilevel", "inner_steps": 2, "prefix_length": 3, "outer_batch_size": 2, **SHORT}
RUNS = {
    "diffusion": ({"name": "masked"}, {"name": "diffusion", "views": 2}),
    "cmlm": ({"name": "masked"}, {"name": "cmlm"}),
    "sft": ({"name": "llama"}, {"name": "sft", "kl_weight": 0.1, "prompt_weight": 0.5, **SHORT}),
    "lora": ({"name": "t5", "adapter": {"kind": "lora", "rank": 2}}, {"name": "sft", **SHORT}),
    "bilevel": ({"name": "t5"}, BILEVEL),
}
PLUG_INS = {
    "sft": {"name": "plug_in:GradientNorm", **SHORT},
    "diffusion": {"name": "plug_in:LeftToRight"},
    "bilevel": BILEVEL | {"name": "plug_in:ByKeyword"},
}
"""Methods in the release's `plug_in.py`, each in the place of one run's own."""
EXPORTED = ("diffusion", "lora")


def config_of(name, root, output):
    model, method = RUNS[name]
    return {
        "output": str(output),
        "model": model | {"name": str(root / "models" / model["name"]), "dropout": 0.0},
        "method": method,
        "data": {"train": str(root / ("tasks" if name == "bilevel" else "rows.jsonl")), "max_length": 64},
        "train": {"steps": STEPS, "batch_size": 5, "lr": 1e-2, "precision": "fp32"},
    }


def write_inputs():
    from tests import tiny, tiny_lms
    from tests.experts import samples
    from tests.methods.bilevel.tasks import write_tasks

    tiny.save_masked_model(ROOT / "models/masked")
    for kind in ("llama", "t5"):
        tiny_lms.save_lm(ROOT / "models" / kind, kind)
    samples.save_embedder(ROOT / "models")
    shutil.rmtree(ROOT / "models/encoder")
    tiny.write_rows(ROOT / "rows.jsonl", tiny.make_rows(23))
    tiny.write_rows(ROOT / "expert-rows.jsonl", samples.rows_of(samples.NUMBERS, samples.ANIMALS))
    (ROOT / "tasks").mkdir()
    write_tasks(ROOT / "tasks")


def answers(model, root):
    """What a stored model writes, and its loss on the rows, which every weight has a part in."""
    import dstrain

    loaded = dstrain.load(model)
    rows = root / ("expert-rows.jsonl" if Path(model).name == "library" else "rows.jsonl")
    return {"texts": loaded.generate(PROMPTS), "loss": dstrain.evaluate(loaded, str(rows), ["loss"])["loss"]}


def train_plug_ins(root, output, configure=config_of):
    """The curves of each plug-in, on two ranks."""
    import dstrain

    curves = {}
    for name, method in PLUG_INS.items():
        run = dstrain.train(configure(name, root, output / name) | {"method": method}, ranks=2).output
        lines = list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))
        keys = [key for key in ("loss", "twin_norm", "hypergrad_norm") if any(key in line for line in lines)]
        curves[name] = {key: [line.get(key) for line in lines] for key in keys}
    return curves


def record_plug_ins(target):
    with tempfile.TemporaryDirectory() as scratch:
        curves = train_plug_ins(target.absolute(), Path(scratch))
    (target / "plug_in.json").write_text(json.dumps(curves, indent=1) + "\n")


def main(target):
    import names

    import dstrain
    from tests.experts.samples import library_config
    from tests.launching import train_each
    from tests.reference import logged

    ROOT.mkdir()
    os.environ["DSTRAIN_CACHE"] = str(ROOT / "scratch")
    write_inputs()
    whole = [config_of(name, ROOT, ROOT / "scratch" / name) for name in RUNS]
    stopped = [config_of(name, ROOT, ROOT / "runs" / name) for name in RUNS]
    for config in stopped:
        config["train"]["stop_after"] = SAVED_STEP
    train_each([*whole, *stopped], ranks=2)
    curves = {name: {"loss": logged(ROOT / "scratch" / name, "loss")} for name in RUNS}
    curves["bilevel"]["hypergrad_norm"] = logged(ROOT / "scratch/bilevel", "hypergrad_norm")
    for name in EXPORTED:
        shutil.copytree(ROOT / "scratch" / name / "model", ROOT / "exports" / name)
    places = ("library", "models/t5", "expert-rows.jsonl", "models/embedder")
    dstrain.train_experts(library_config(*(ROOT / place for place in places)), ranks=2)

    stored = [*(f"runs/{name}" for name in RUNS), *(f"exports/{name}" for name in EXPORTED), "library"]
    results = {"curves": curves, "answers": {place: answers(ROOT / place, ROOT) for place in stored}}
    for name, values in (("results", results), ("names", names.describe())):
        (ROOT / f"{name}.json").write_text(json.dumps(values, indent=1) + "\n")
    shutil.copytree(ROOT, target, ignore=shutil.ignore_patterns("scratch", "logs", "locks"))
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (record_plug_ins if folder.exists() else main)(folder)
