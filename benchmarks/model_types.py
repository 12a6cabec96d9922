"""Which of transformers' text model types train, and do they train rightly?

    python benchmarks/model_types.py
    python benchmarks/model_types.py mixtral 'qwen3*' --ranks 2 --set train.gradient_checkpointing=true

For each causal, masked and seq2seq type, a tiny model is saved with `save_pretrained`, trained for two steps
and exported. The judge is plain transformers and PyTorch, on one example at a time: each step's loss and
gradient norm must be theirs, and so must the loss of the export, which transformers loads. dstrain then loads
the export too, and generates with it.

    packed, plain   it trains, on that path
    refused         dstrain says why not
    WRONG           a figure differs from the judge's
    CRASHED         a traceback, or no end

The counts are of the types that transformers itself can save, reload and run on text. The exit status is 1 if
any type is wrong or crashes.
"""

import argparse
import fnmatch
import gc
import importlib
import logging
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
os.environ["OMP_NUM_THREADS"] = "1"  # a pool of threads would not survive a fork

import torch
import torch.distributed as dist
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto import modeling_auto

import dstrain
from dstrain.config.loading import load_config
from dstrain.config.schema import Config
from dstrain.distributed.identity import Identity
from dstrain.distributed.ranks import Ranks
from dstrain.distributed.signals import Signals
from dstrain.distributed.watchdog import Watchdog
from dstrain.engine.internals import import_deepspeed
from dstrain.training.trainer import Trainer

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import plain_types, tiny, tiny_types

TYPES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
VERDICTS = ("packed", "plain", "refused", "WRONG", "CRASHED")
TOLERANCES = {"fp32": 1e-3, "bf16": 0.1}
SECONDS = 120
FORK = multiprocessing.get_context("fork")


class Result(NamedTuple):
    verdict: str
    detail: str = ""
    runs_in_transformers: bool = True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], help="model types, with shell wildcards")
    parser.add_argument("--family", choices=TYPES, action="append")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of each run"
    )
    parser.add_argument("--verbose", action="store_true", help="show the runs' messages and tracebacks")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warm_up()

    results: dict[str, list[Result]] = {}
    for family in options.family or TYPES:
        for name in TYPES[family]:
            if any(fnmatch.fnmatch(name, pattern) for pattern in options.names):
                result = in_fork(family, name, options)
                results.setdefault(family, []).append(result)
                mark = "" if result.runs_in_transformers else "(not counted) "
                print(f"{family:8}{name:28}{result.verdict:9}{mark}{result.detail}"[:400], flush=True)

    print(f"\ntransformers {transformers.__version__}, {options.ranks} rank(s) {' '.join(options.set)}")
    for family, own in results.items():
        counts = Counter(result.verdict for result in own if result.runs_in_transformers)
        share = (counts["packed"] + counts["plain"]) / max(counts.total(), 1)
        listed = ", ".join(f"{counts[verdict]} {verdict.lower()}" for verdict in VERDICTS)
        print(f"{family}: transformers runs {counts.total()} of {len(own)}. {listed}. {share:.1%} train.")
    sys.exit(any(result.verdict.isupper() for own in results.values() for result in own))


def warm_up() -> None:
    """Make here the slow imports and tables that every run would make."""
    import_deepspeed(torch.device("cpu"))
    for module in ("deepspeed.runtime.zero.muon.muon_optimizer", "dstrain.inference.model", "peft"):
        importlib.import_module(module)
    get_checkpoint_conversion_mapping("mixtral")
    gc.freeze()  # DeepSpeed collects garbage as it starts


def in_fork(family: str, name: str, options: argparse.Namespace) -> Result:
    """Try a type in processes of its own, so that a crash or a hang ends only those."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        [stock] = forked(1, options.verbose, try_in_transformers, folder / "base", family, name)
        if not (folder / "base/tokenizer.json").exists():
            return Result("unbuilt", stock.detail, False)
        config = run_config(folder, family, options.set)
        results = forked(options.ranks, options.verbose, try_in_dstrain, config, stock.verdict == "runs")
    result = next((result for result in results if result.verdict == "CRASHED"), results[0])
    if stock.verdict == "runs":
        return result
    return Result(result.verdict, f"{result.detail} [transformers: {stock.detail}]", False)


def forked(count: int, verbose: bool, function: Any, *arguments: Any) -> list[Result]:
    """Call `function(identity, *arguments)` in `count` forks, and return the results that arrive in time."""

    def child(rank: int, pipe: Any) -> None:
        if not verbose:
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        try:
            pipe.send(function(Identity(rank, count, rank), *arguments))
        except dstrain.UserError as error:
            pipe.send(Result("refused", " ".join(str(error).split())))
        except Exception as error:
            traceback.print_exc()
            place = traceback.extract_tb(error.__traceback__)[-1]
            message = f"{Path(place.filename).name}:{place.lineno} {type(error).__name__}: {error}"
            pipe.send(Result("CRASHED", " ".join(message.split())[:200]))

    processes, results = [], []
    for rank in range(count):
        ours, theirs = FORK.Pipe(duplex=False)
        process = FORK.Process(target=child, args=(rank, theirs))
        process.start()
        theirs.close()
        processes.append((process, ours))
    for _, pipe in processes:
        try:
            results.append(pipe.recv() if pipe.poll(SECONDS) else Result("CRASHED", "it hangs"))
        except EOFError:
            results.append(Result("CRASHED", "its process died"))
    for process, _ in processes:
        process.kill()
        process.join()
    return results


def try_in_transformers(identity: Identity, folder: Path, family: str, name: str) -> Result:
    tiny_types.save_tiny(folder, name, family)
    ids = torch.arange(6, 25)[None]
    inputs = {"input_ids": ids, **({"decoder_input_ids": ids} if family == "seq2seq" else {})}
    logits = plain_types.load_stock(folder, family)(**inputs, use_cache=False).logits
    assert logits.isfinite().all(), "its logits are not finite"
    return Result("runs")


def run_config(folder: Path, family: str, overrides: list[str]) -> Config:
    rows = tiny.write_rows(folder / "rows.jsonl", tiny.make_rows(10))
    values = {
        "output": str(folder / "run"),
        "model": {"name": str(folder / "base"), "dropout": 0.0},
        "data": {"train": str(rows), "max_length": 64},
        "method": {"name": "diffusion", "canvas": 4} if family == "masked" else {"name": "sft"},
        # With so large an epsilon, Adam does not turn rounding errors into whole steps.
        "train": {"steps": 2, "batch_size": 5, "lr": 3e-3, "eps": 1e-4, "precision": "fp32"},
    }
    return load_config(values, ["train.schedule=constant", *overrides]).anchored()


def try_in_dstrain(identity: Identity, config: Config, has_judge: bool) -> Result:
    folder = Path(config.output).parent
    os.environ["DSTRAIN_CACHE"] = str(folder / "cache")
    logging.getLogger("dstrain").setLevel(logging.ERROR)
    store = dist.FileStore(str(folder / "store"), identity.size)
    trainer = Trainer(config, Ranks(identity, store, Signals(), Watchdog(identity.rank, store, print)))
    outcome = trainer.run(accept_changes=False)
    if identity.rank == 0:
        try:
            if has_judge:
                plain_types.assert_like_transformers(config, TOLERANCES[config.train.precision])
        except AssertionError as error:
            return Result("WRONG", " ".join(str(error).split()))
        dstrain.load(outcome.model, device="cpu").generate(["eins zwei drei", "rot"], max_new_tokens=3)
    return Result("packed" if trainer.meta_model.network.packs else "plain")


if __name__ == "__main__":
    main()
