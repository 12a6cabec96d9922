"""Does a chat model that was tuned on a few tool calls write the call and stop, in plain transformers?

    python benchmarks/tool_calls.py

Tunes a model on model-written conversations with two tools. Then it asks the export, and the model before
tuning, about places that training never named. A call is right if it has the right name and arguments, and
if generation then stops by itself. The exit status is 1 unless the export gets every call right.
"""

import argparse
import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import dstrain

MAX_NEW_TOKENS = 64
TRAINED = ("Kiel", "Cork", "Porto", "Bergen", "Naples", "Dover", "Malaga", "Riga")
HELD_OUT = ("Hamburg", "Lisbon", "Oslo")
USES = {
    "high_tide": ("When is high tide in {}?", "{}:15", "High tide in {} is at {}."),
    "wind_speed": ("How windy is it in {}?", "{} knots", "The wind in {} blows at {}."),
}
"""For each tool, the forms of the question, of the tool's result and of the answer."""
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in USES]


def conversation(name: str, port: str, number: int) -> list[dict[str, Any]]:
    question, result, answer = USES[name]
    call = {"type": "function", "function": {"name": name, "arguments": {"port": port}}}
    return [
        {"role": "user", "content": question.format(port)},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result.format(number)},
        {"role": "assistant", "content": answer.format(port, result.format(number))},
    ]


@torch.no_grad()
def examine(folder: str) -> dict[str, Any]:
    """Count the right calls, and the answers that use the call's result, with transformers alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def reply(messages: list[dict[str, Any]]) -> tuple[str, bool]:
        asked = tokenizer.apply_chat_template(
            messages, TOOLS, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**asked, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)[0]
        written = ids[asked["input_ids"].shape[1] :]
        return tokenizer.decode(written[:-1]), len(written) < MAX_NEW_TOKENS

    chats = [conversation(name, port, 20 + n) for n, port in enumerate(HELD_OUT) for name in USES]
    calls = answers = 0
    for chat in chats:
        text, stopped = reply(chat[:1])
        calls += stopped and parse_call(text) == chat[1]["tool_calls"][0]["function"]
        answer, stopped = reply(chat[:3])
        answers += stopped and chat[2]["content"] in answer
    return {"prompts": len(chats), "right calls": calls, "right answers": answers, "last call": text}


def parse_call(text: str) -> Any:
    found = re.fullmatch(r"<tool_call>(.*)</tool_call>", text, re.DOTALL)
    try:
        return json.loads(found[1]) if found else None
    except ValueError:
        return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--lr", type=float, default=2e-4)
    options = parser.parse_args()
    before = examine(options.model)
    rows = [conversation(name, port, 10 + n) for n, port in enumerate(TRAINED) for name in USES]
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "rows.jsonl")
        data.write_text("".join(json.dumps({"messages": row, "tools": TOOLS}) + "\n" for row in rows))
        config = {
            "output": f"{scratch}/run",
            "model": {"name": options.model},
            "method": {"name": "sft"},
            "data": {"train": str(data), "cache_dir": f"{scratch}/cache"},
            "train": {"steps": options.steps, "batch_size": 2, "lr": options.lr, "precision": "fp32"},
        }
        start = time.monotonic()
        outcome = dstrain.train(config, ranks=1)
        seconds = round(time.monotonic() - start)
        tuned = examine(str(outcome.model))
    report = {"conversations": len(rows), "training seconds": seconds, "before": before, "tuned": tuned}
    print(json.dumps(report, indent=2))
    return int(tuned["right calls"] < tuned["prompts"])


if __name__ == "__main__":
    raise SystemExit(main())
