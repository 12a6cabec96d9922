"""cmlm beside diffusion at the same budget.

DATA is a folder with tatoeba_de_en/{train,test}.jsonl.
Run the stages in their order. A training stage continues where it was stopped.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import dstrain
from dstrain.data.reading import read_examples
from dstrain.evaluation.metrics import score

METHODS = ("cmlm", "diffusion")
DECODING_STEPS = (1, 4, 10)
ROWS = 200
ROWS_ONE_AT_A_TIME = 10


def train(method: str, options: argparse.Namespace) -> None:
    config = {
        "output": options.output / method,
        "model": {"name": options.model, "trim_vocab": True},
        "method": {"name": method},
        "data": {"train": options.data / "tatoeba_de_en/train.jsonl", "max_length": 64},
        "train": {"steps": 100, "batch_size": 32, "lr": 2e-4, "warmup_ratio": 0.1},
        "checkpoint": {"keep": 1},
    }
    dstrain.train(config, options.set, ranks=1)


def translate(options: argparse.Namespace) -> None:
    examples = list(read_examples(str(options.data / "tatoeba_de_en/test.jsonl")))[:ROWS]
    for method in METHODS:
        model = dstrain.load(options.output / method)
        generate = partial(model.generate, gold_length=options.gold_length)
        generate(examples[:2])  # the first call prepares the tokenizer and the kernels
        for steps in DECODING_STEPS:
            started = time.perf_counter()
            predictions = generate(examples, steps=steps)
            batched = time.perf_counter()
            for example in examples[:ROWS_ONE_AT_A_TIME]:
                generate([example], steps=steps)
            report(
                {"method": method, "steps": steps},
                **score(["bleu", "chrf"], predictions, examples),
                batched_ms_per_row=1000 * (batched - started) / len(examples),
                single_ms_per_row=1000 * (time.perf_counter() - batched) / ROWS_ONE_AT_A_TIME,
            )


def report(labels: dict[str, object], **figures: float) -> None:
    print(json.dumps(labels | {name: round(value, 1) for name, value in figures.items()}), flush=True)


STAGES = {**{f"train-{method}": partial(train, method) for method in METHODS}, "translate": translate}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--stage", choices=STAGES, help="run this one, not all")
    parser.add_argument("--output", type=Path, default=Path("runs/cmlm-and-diffusion"))
    parser.add_argument("--model", default="FacebookAI/xlm-roberta-base")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change the training")
    parser.add_argument("--gold-length", action="store_true", help="translate at the references' lengths")
    arguments = parser.parse_args()
    for stage in [arguments.stage] if arguments.stage else STAGES:
        STAGES[stage](arguments)
