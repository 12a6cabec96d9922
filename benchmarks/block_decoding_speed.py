"""Is block decoding with its exact cache faster than a plain loop, and does it write the same text?

    python benchmarks/block_decoding_speed.py EXPORT PROMPTS.jsonl [--rows 1 4]

EXPORT is a causal block model from dstrain. Each prompt is cut to 128 tokens, and both write exactly 128
more, one a pass. The plain loop runs the stock model on the whole batch, up to the end of the current block.
"""

import argparse
import json
import time

import torch
import transformers
from measuring import machine

import dstrain
from dstrain.data.example import Example
from dstrain.data.reading import read_examples
from dstrain.distributed.memory import keeping_freed_memory

PROMPT_TOKENS = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("export")
    parser.add_argument("data")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4], help="the batch sizes to time")
    parser.add_argument("--new-tokens", type=int, default=128)
    options = parser.parse_args()

    ours = dstrain.load(options.export, device="cpu")
    layout, plain = ours.method.layout, PlainLoop(options.export)
    frame = len(layout.prompts([Example("a")])[0]) - 1
    texts = layout.tokenizer.encode([row.prompt for row in read_examples(options.data)])
    cut = [Example(layout.tokenizer.decode(ids[: PROMPT_TOKENS - frame])) for ids in texts]
    fitting = [row for row, ids in zip(cut, layout.prompts(cut), strict=True) if len(ids) == PROMPT_TOKENS]
    contenders = {
        "dstrain": lambda rows, length: ours.generate(rows, length=length),
        "plain": lambda rows, length: plain([tokens.ids.tolist() for tokens in layout.prompts(rows)], length),
    }
    results = {}
    for count in options.rows:
        seconds, written = {}, {}
        for name, decode in contenders.items():
            decode(fitting[:count], 2)
            started = time.perf_counter()
            with keeping_freed_memory("cpu"):  # dstrain does this for itself
                written[name] = decode(fitting[:count], options.new_tokens)
            seconds[name] = round(time.perf_counter() - started, 1)
        same = sum(one == other for one, other in zip(*written.values(), strict=True))
        speed_up = round(seconds["plain"] / seconds["dstrain"], 2)
        results[f"{count} rows"] = {
            "seconds": seconds,
            "speed-up": speed_up,
            "same text": f"{same} of {count}",
        }
    print(json.dumps({"machine": machine(), **results}, indent=2))


class PlainLoop:
    def __init__(self, export: str) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(export)

    @torch.no_grad()
    def __call__(self, prompts: list[list[int]], length: int) -> list[str]:
        about, rows = self.model.config.diffusion, torch.arange(len(prompts))
        mask, size = about["mask_token_id"], about["block_size"]
        special = [index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special]
        ids = torch.nn.functional.pad(torch.tensor(prompts), (0, length + size), value=mask)
        for step in range(length):
            start = (PROMPT_TOKENS + step) // size * size
            block = torch.arange(start + size) // size
            logits = self.model(
                ids[:, : start + size], attention_mask=(block[:, None] >= block)[None, None], use_cache=False
            ).logits
            logits = logits[:, start - about["shift"] :][:, :size]
            logits[..., special] = -torch.inf
            confidence, best = logits.softmax(-1).max(-1)
            place = confidence.masked_fill(ids[:, start : start + size] != mask, -1).argmax(1)
            ids[rows, start + place] = best[rows, place]
        written = ids[:, PROMPT_TOKENS : PROMPT_TOKENS + length]
        return [self.tokenizer.decode(row, clean_up_tokenization_spaces=False).strip() for row in written]


if __name__ == "__main__":
    main()
