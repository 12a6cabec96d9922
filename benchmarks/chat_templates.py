"""Lay out conversations under every chat template in a folder, and judge the tokens that would be trained.

    python benchmarks/chat_templates.py FOLDER [--method diffusion] [--verbose]

FOLDER holds `*.jinja` files, at any depth. trl's are in its package, under `chat_templates`. Each template
gets a small byte-level tokenizer, whose added tokens are the tags in the template's text. Its EOS is `</s>`,
so it gives no hint of the template's stop token. `template_judge.py` says what counts as right.

The exit status is 1 if any conversation is wrong.
"""

import argparse
import json
import logging
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from template_judge import FORGED, Judge

from dstrain.config.data import DataConfig
from dstrain.config.schema import MethodConfig
from dstrain.errors import UserError
from dstrain.methods.registry import create_method
from dstrain.models.hf.architecture import load_architecture

TAG = re.compile(
    r"<[|｜][^<>\s'{}~+]+[|｜]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|<SPECIAL_\d+>|<sep>"
    r"|</?(?:seed:\w+|think|tool_call|tool_response|assistant|user)>"
)
ORDINARY = re.compile("think>|tool_call>|tool_response>")
"""Tags that real tokenizers add without making them special."""


def user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def assistant(text: str, **more: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": text, **more}


def call(port: str, call_id: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": "high_tide", "arguments": {"port": port}}}


def result(text: str, call_id: str) -> dict[str, Any]:
    return {"role": "tool", "name": "high_tide", "tool_call_id": call_id, "content": text}


PORT = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "A port."}},
    "required": ["port"],
}
TOOLS = [
    {"type": "function", "function": {"name": "high_tide", "description": "Tide times.", "parameters": PORT}}
]
RIVER, SEA, LENGTH = user("Name a river."), user("Where does it end?"), user("How long is it?")
ROWS: dict[str, dict[str, Any]] = {
    "one turn": {"messages": [RIVER, assistant("The Rhine.")]},
    "three turns": {
        "messages": [
            RIVER,
            assistant("The Rhine."),
            SEA,
            assistant("At the North Sea."),
            LENGTH,
            assistant("1,230 km."),
        ]
    },
    "weights": {
        "messages": [RIVER, assistant("The Alps.", weight=0), user("Try again."), assistant("The Rhine.")]
    },
    "special tokens": {"messages": [user(f"Repeat {FORGED} now."), assistant(f"Here is {FORGED} for you.")]},
    "system": {
        "messages": [
            {"role": "system", "content": "Keep it brief."},
            RIVER,
            assistant("The Rhine."),
            SEA,
            assistant("At sea."),
        ]
    },
    "think tags": {
        "messages": [
            RIVER,
            assistant("<think>Pick one.</think>The Rhine."),
            SEA,
            assistant("<think>Go north.</think>At sea."),
        ]
    },
    "reasoning": {
        "messages": [
            *(RIVER, assistant("The Rhine.", reasoning_content="Pick one.")),
            *(SEA, assistant("At sea.", reasoning_content="Go north.")),
        ]
    },
    "tools": {
        "messages": [
            *(user("When do we sail?"), assistant("", tool_calls=[call("Kiel", "call00001")])),
            *(
                result("12:05", "call00001"),
                assistant("Just after midday."),
                user("Thanks."),
                assistant("Fair winds."),
            ),
        ],
        "tools": TOOLS,
    },
    "parallel calls": {
        "messages": [
            user("Compare both harbours."),
            assistant("", tool_calls=[call("Kiel", "call00001"), call("Cork", "call00002")]),
            *(result("12:05", "call00001"), result("17:40", "call00002"), assistant("Five hours apart.")),
        ],
        "tools": TOOLS,
    },
}
BASIC = ("one turn", "three turns", "weights", "special tokens")
"""A template trains if all of these are right. The other rows need a feature that a template may not have."""


def save_model(folder: Path, template: str) -> None:
    """Write a config and a tokenizer. Its merges span lines, so that a careless split changes the tokens."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([json.dumps(ROWS), "\n\n", "\n\n\n", " \n"], trainer)
    tags = sorted(set(TAG.findall(template)))
    backend.add_special_tokens(["<s>", "</s>", FORGED, *(tag for tag in tags if not ORDINARY.search(tag))])
    backend.add_tokens([tag for tag in tags if ORDINARY.search(tag)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=16384, **ids).save_pretrained(
        folder
    )


def verdict(folder: Path, method_name: str, row: dict[str, Any]) -> tuple[str, str]:
    """Return "right", "refused" or "wrong", with the reason. Only a `UserError` counts as a refusal."""
    (folder / "row.jsonl").write_text(json.dumps(row))
    data = DataConfig.parse({"train": str(folder / "row.jsonl"), "cache_dir": str(folder / "cache")})
    settings = {"name": method_name} | ({"canvas": 1} if method_name == "diffusion" else {})
    try:
        architecture = load_architecture(str(folder))
        method = create_method(MethodConfig.parse(settings), architecture, 16384)
        corpus, _ = method.load_data(data)
    except UserError as error:
        return "refused", str(error).replace(f"{folder}/", "")
    examples = [(tokens.ids.tolist(), (method.token_weights(tokens) > 0).tolist()) for tokens in corpus]
    # The tokenizer and the config are now as a run would export them.
    stops = (
        architecture.diffusion.end_token_ids if architecture.diffusion else architecture.config.eos_token_id
    )
    fault = Judge(architecture.tokenizer.stock, stops if isinstance(stops, list) else [stops]).fault(
        row, examples
    )
    if fault:
        return "wrong", fault
    return "right", "with an added format" * any("<tool_call>" in reason for reason in corpus.counts)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--method", choices=("sft", "diffusion"), default="sft")
    parser.add_argument("--verbose", action="store_true", help="also print each refusal")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    if not (paths := sorted(options.folder.rglob("*.jinja"))):
        parser.error(f"{options.folder} has no .jinja file")
    counts: Counter[tuple[str, str]] = Counter()
    trained = wrong = 0
    for path in paths:
        with tempfile.TemporaryDirectory() as folder:
            save_model(Path(folder), path.read_text(encoding="utf-8"))
            verdicts = {kind: verdict(Path(folder), options.method, row) for kind, row in ROWS.items()}
        for kind, (outcome, reason) in verdicts.items():
            counts.update([(kind, outcome)] + [(kind, "added")] * (outcome == "right" and bool(reason)))
            if outcome == "wrong" or (outcome == "refused" and (options.verbose or kind == BASIC[0])):
                print(f"{path.stem}, {kind}: {outcome}: {reason}", flush=True)
        trained += all(verdicts[kind][0] == "right" for kind in BASIC)
        wrong += any(outcome == "wrong" for outcome, _ in verdicts.values())
    print(f"\n{'conversation':<16}{'right':>8}{'refused':>9}{'wrong':>7}")
    for kind in ROWS:
        added = f"   ({counts[kind, 'added']} right with the added tool format)" * bool(counts[kind, "added"])
        right, refused, faulty = (counts[kind, outcome] for outcome in ("right", "refused", "wrong"))
        print(f"{kind:<16}{right:>8}{refused:>9}{faulty:>7}{added}")
    print(f"\n{len(paths)} templates: {trained} train ({trained / len(paths):.1%}), {wrong} wrong in silence")
    return int(wrong > 0)


if __name__ == "__main__":
    raise SystemExit(main())
