"""How much does SmolLM2-135M learn as a diffusion model in a few minutes, with full attention and in blocks?

    python benchmarks/adaptation_quality.py FOLDER OUTPUT [--steps 120] [--only full blocks causal]

FOLDER holds train.jsonl, valid.jsonl and test.jsonl. Runs in OUTPUT are continued or reused if they exist.
Every figure is in nats for each token of the held-out responses, their end tokens included. "Before" is the
same recipe after one step at a learning rate of 0. "causal" is `sft` on the same examples.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from measuring import machine, read_lines

import dstrain
from dstrain.config.loading import load_config
from dstrain.data.reading import read_examples
from dstrain.training.spec import build_run_spec

RUNS = {
    "full": ("diffusion-smollm2", [], "elbo"),
    "blocks": ("block-diffusion-smollm2", [], "elbo"),
    "causal": ("diffusion-smollm2", ["method={name: sft, decoding: {max_new_tokens: 16}}"], "loss"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--rows", type=int, default=200, help="of the test set")
    parser.add_argument("--draws", type=int, default=8)
    parser.add_argument("--only", nargs="*", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    print(json.dumps({"machine": machine(), "unigram": unigram_loss(options)}), flush=True)
    for name in options.only:
        print(json.dumps({name: measure(name, options)}, ensure_ascii=False), flush=True)


def config_of(name: str, options: argparse.Namespace, *more: str):
    recipe, changes, _ = RUNS[name]
    data = [f"data.train={options.folder / 'train.jsonl'}", "data.valid=null"]
    return load_config(recipe, [f"output={options.output / name}", *data, *changes, *more])


def measure(name: str, options: argparse.Namespace) -> dict:
    test = options.folder / "test.jsonl"
    prompts = [row["prompt"] for row in read_lines(test)[:3]]

    def score(model: str) -> dict:
        return dstrain.evaluate(model, test, [RUNS[name][2]], limit=options.rows, draws=options.draws)

    after = dstrain.train(config_of(name, options, f"train.steps={options.steps}"))
    untrained = ("train.steps=1", "train.lr=0", "train.batch_size=1", f"output={after.output}-before")
    before = dstrain.train(config_of(name, options, *untrained))
    steps = read_lines(Path(after.output, "metrics.jsonl"))
    return {
        "minutes": round(sum(step["tokens"] / step["tokens_per_s"] for step in steps) / 60, 1),
        "before": score(before.model),
        "after": score(after.model),
        "samples": dict(zip(prompts, dstrain.load(after.model).generate(prompts), strict=True)),
    }


def unigram_loss(options: argparse.Namespace) -> float:
    """Counted on all the training responses, with the add-k smoothing that suits the test rows best."""
    spec = build_run_spec(config_of("causal", options))
    test = spec.method.layout(list(read_examples(str(options.folder / "test.jsonl")))[: options.rows])
    seen, held_out = (
        np.concatenate([tokens.ids[tokens.answer] for tokens in examples])
        for examples in ([spec.train[index] for index in range(len(spec.train))], test)
    )
    counts = np.bincount(seen, minlength=spec.method.architecture.config.vocab_size)
    return min(
        float(-np.log((counts + k) / (counts + k).sum())[held_out].mean()) for k in (1, 0.3, 0.1, 0.03, 0.01)
    )


if __name__ == "__main__":
    main()
