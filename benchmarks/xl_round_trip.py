"""Does a model of XLM-R-XL's shape (3.5B) load, step, save, resume and export in bounded memory?

    python benchmarks/xl_round_trip.py FOLDER

It writes 7 GB of random bf16 weights to FOLDER, takes a step of LoRA on two ranks, resumes on one, and
exports with the adapter folded in. It prints the most memory without a file behind it that one process held.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
from measuring import UnbackedMemory, dstrain_command, machine, read_lines

from dstrain import recipes
from dstrain.methods.diffusion.method import Diffusion
from dstrain.models.hf.architecture import load_architecture
from dstrain.models.hf.export_format import write_export
from dstrain.models.hf.export_info import ExportInfo
from dstrain.models.meta_model import build_meta_model
from dstrain.planning.synthetic import SyntheticWeights

LOADED = "XL_ROUND_TRIP_LOADED"


class Announcing(Diffusion):
    def before_step(self, examples: object, step: int) -> dict:
        Path(os.environ[LOADED]).touch()
        return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    os.environ |= {LOADED: str(folder / "loaded"), "PYTHONPATH": str(Path(__file__).parent.absolute())}
    config = write_inputs(folder)

    size = sum(path.stat().st_size for path in (folder / "base").glob("model*.safetensors"))
    print(json.dumps({"machine": machine(), "model_gib": round(size / 2**30, 2)}), flush=True)
    watch("two ranks, a step and a save", "train", config, "train.stop_after=1", "--ranks", 2)
    watch("one rank, resumed", "train", config, "--ranks", 1)
    watch("export", "export", folder / "run", folder / "merged", "--merge")
    steps = read_lines(folder / "run/metrics.jsonl")
    print(json.dumps([{key: step[key] for key in ("step", "loss", "grad_norm", "tokens")} for step in steps]))


def write_inputs(folder: Path) -> Path:
    (sizes := folder / "sizes").mkdir(parents=True)
    (sizes / "config.json").write_text(json.dumps(recipes.architecture("facebook/xlm-roberta-xl")))
    transformers.AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base").save_pretrained(sizes)
    architecture = load_architecture(str(sizes))
    weights = SyntheticWeights(build_meta_model(architecture, None, dict).weights.shapes)
    about = ExportInfo(method={"name": "diffusion"}, max_length=32, step=0, base_model="none")
    write_export(folder / "base", architecture, weights, about, torch.bfloat16)

    row = {"prompt": "Der Hund schläft im Garten.", "response": "The dog sleeps in the garden."}
    (folder / "rows.jsonl").write_text((json.dumps(row) + "\n") * 4)
    config = {
        "output": str(folder / "run"),
        "model": {"name": str(folder / "base"), "adapter": {"kind": "lora"}},
        "method": {"name": "xl_round_trip:Announcing", "length_weight": 0},
        "data": {"train": str(folder / "rows.jsonl")},
        "train": {"steps": 2, "batch_size": 2, "precision": "bf16"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def watch(name: str, *arguments: object) -> None:
    loaded, started, peaks = Path(os.environ[LOADED]), time.perf_counter(), {}
    loaded.unlink(missing_ok=True)
    with subprocess.Popen(dstrain_command(*arguments), stdout=sys.stderr) as process:
        with UnbackedMemory(process.pid) as memory:
            while process.poll() is None:
                time.sleep(0.05)
                if loaded.exists() and not peaks:
                    peaks["while_loading_gib"] = round(memory.peak / 2**30, 2)
        if process.returncode:
            raise SystemExit(f"{name}: exit code {process.returncode}")
    peaks |= {"peak_gib": round(memory.peak / 2**30, 2), "seconds": round(time.perf_counter() - started)}
    print(json.dumps({name: peaks}), flush=True)


if __name__ == "__main__":
    main()
