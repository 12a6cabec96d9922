"""Is diffusion decoding faster than a plain loop that computes all logits at every step?

    python benchmarks/decoding_speed.py EXPORT TEST.jsonl

EXPORT is a diffusion model from dstrain. Both decode at the gold lengths, over the whole vocabulary.
The plain loop runs a stock model on padded batches of rows that are sorted by length.
"""

import argparse
import json
import math
import time

import torch
import transformers
from measuring import machine
from torch.nn.utils.rnn import pad_sequence

import dstrain
from dstrain.data.example import Example
from dstrain.data.reading import read_examples
from dstrain.distributed.memory import keeping_freed_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("export")
    parser.add_argument("data")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=16, help="of the plain loop")
    options = parser.parse_args()

    ours, plain = dstrain.load(options.export, device="cpu"), PlainLoop(options.export, options.batch_size)
    ours.network.vocabulary.kept = ours.network.vocabulary.kept[:0]  # a trimmed model would skip most logits
    # dstrain would cut a longer row's prompt, and the plain loop would not.
    fitting = [row for row in read_examples(options.data) if len(plain.canvas(row)) <= ours.method.max_length]
    examples, seconds, texts = fitting[: options.rows], {}, {}
    contenders = {
        "dstrain": lambda rows, steps: ours.generate(rows, steps=steps, gold_length=True),
        "plain": plain,
    }
    for name, decode in contenders.items():
        decode(examples[:2], 1)
        started = time.perf_counter()
        with keeping_freed_memory("cpu"):  # dstrain does this for itself
            texts[name] = decode(examples, options.steps)
        seconds[name] = round(time.perf_counter() - started, 1)
    same = sum(one == other for one, other in zip(*texts.values(), strict=True))
    result = {"seconds": seconds, "speed-up": round(seconds["plain"] / seconds["dstrain"], 2)}
    print(json.dumps({"machine": machine(), **result, "same output": f"{same} of {len(examples)}"}, indent=2))


class PlainLoop:
    def __init__(self, export: str, batch_size: int) -> None:
        self.model = transformers.AutoModelForMaskedLM.from_pretrained(export, dtype=torch.float32).eval()
        self.tokenizer, self.batch_size = transformers.AutoTokenizer.from_pretrained(export), batch_size

    def __call__(self, examples: list[Example], steps: int) -> list[str]:
        canvases = [self.canvas(example) for example in examples]
        order, texts = sorted(range(len(examples)), key=lambda index: len(canvases[index])), {}
        for start in range(0, len(order), self.batch_size):
            batch = order[start : start + self.batch_size]
            texts.update(zip(batch, self.denoise([canvases[index] for index in batch], steps), strict=True))
        return [texts[index] for index in range(len(examples))]

    def canvas(self, example: Example) -> torch.Tensor:
        masks = [self.tokenizer.mask_token_id] * len(self.tokenizer.tokenize(example.response))
        return torch.tensor([*self.tokenizer(example.prompt).input_ids, *masks, self.tokenizer.eos_token_id])

    @torch.no_grad()
    def denoise(self, canvases: list[torch.Tensor], steps: int) -> list[str]:
        mask, pad = self.tokenizer.mask_token_id, self.tokenizer.pad_token_id
        ids = pad_sequence(canvases, batch_first=True, padding_value=pad)
        response, real = ids == mask, ids != pad
        for step in range(1, steps + 1):
            logits = self.model(ids, attention_mask=real).logits
            logits[..., mask] = -math.inf
            scores, best = logits.log_softmax(-1).max(-1)
            ids = torch.where(ids == mask, best, ids)
            left = (response.sum(1).double() * math.cos(math.pi * step / (2 * steps)) + 1e-9).floor()
            ranks = scores.masked_fill(~response, math.inf).argsort(dim=1, stable=True).argsort(1)
            ids[ranks < left[:, None]] = mask
        rows = (row[own] for row, own in zip(ids, response, strict=True))
        return [self.tokenizer.decode(row, skip_special_tokens=True).strip() for row in rows]


if __name__ == "__main__":
    main()
