"""How often does truncation keep a row's instruction, under each value of `data.truncation`?

    python benchmarks/truncation.py dolly.jsonl [--max-length 256] [--models NAME[:METHOD] ...]

The data is JSON Lines with `instruction`, `context` and `response`, as in databricks-dolly-15k. The check
uses nothing of the truncation's own: it decodes each trained example with the stock tokenizer, and looks for
the instruction in that text. An instruction "fits" if the row without its context is within the limit.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from dstrain.config.data import DataConfig
from dstrain.config.schema import MethodConfig
from dstrain.data.example import Example
from dstrain.methods.registry import create_method
from dstrain.models.hf.architecture import load_architecture

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct:sft",
    "HuggingFaceTB/SmolLM2-135M-Instruct:diffusion",
    "google-t5/t5-small:sft",
    "FacebookAI/xlm-roberta-base:diffusion",
    "FacebookAI/xlm-roberta-base:cmlm",
]


def squeezed(stock, ids):
    """Decode without whitespace, which a tokenizer may normalise where two texts meet."""
    return "".join(stock.decode(ids, clean_up_tokenization_spaces=False).split())


def measure(method, rows, path, rule):
    stock, limit = method.architecture.tokenizer.stock, method.max_length
    with tempfile.TemporaryDirectory() as cache:
        data = DataConfig.parse({"train": path, "truncation": rule, "cache_dir": cache, "workers": 1})
        start = time.process_time()
        corpus, _ = method.load_data(data)
        seconds = time.process_time() - start
        trained = {int(corpus.example(i).origin.rpartition(" ")[2]): corpus[i] for i in range(len(corpus))}
    prompts = ["\n\n".join(filter(str.strip, [row["instruction"], row["context"]])) for row in rows]
    whole = method.layout(
        [Example(prompt, row["response"]) for prompt, row in zip(prompts, rows, strict=True)]
    )
    bare = method.layout([Example(row["instruction"], row["response"]) for row in rows])
    counts = dict.fromkeys(["too long", "instruction fits", "instruction kept", "short rows changed"], 0)
    for line, (row, full, alone) in enumerate(zip(rows, whole, bare, strict=True), 1):
        tokens = trained.get(line)
        if len(full) <= limit:
            counts["short rows changed"] += tokens is not None and any(tokens.ids[: len(full)] != full.ids)
            continue
        counts["too long"] += 1
        if len(alone) <= limit:
            wanted = squeezed(stock, stock(row["instruction"], add_special_tokens=False)["input_ids"])
            read = "" if tokens is None else squeezed(stock, tokens.ids[~tokens.answer].tolist())
            counts["instruction fits"] += 1
            counts["instruction kept"] += wanted in read
    longest = max(map(len, trained.values()))
    return {"dropped": len(rows) - len(trained), **counts, "longest": longest, "cpu s": round(seconds, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--models", nargs="+", default=MODELS)
    options = parser.parse_args()
    with Path(options.data).open(encoding="utf-8") as file:
        rows = list(map(json.loads, file))
    for model in options.models:
        name, _, method_name = model.partition(":")
        settings = MethodConfig.parse({"name": method_name or "sft"})
        method = create_method(settings, load_architecture(name), options.max_length)
        for rule in ("prompt_start", "keep_task"):
            figures = measure(method, rows, options.data, rule)
            print(json.dumps({"model": model, "truncation": rule, "rows": len(rows), **figures}), flush=True)


if __name__ == "__main__":
    main()
