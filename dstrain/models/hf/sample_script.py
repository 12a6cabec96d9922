"""Sample from the diffusion model in this folder, with torch and transformers (and peft for an adapter).

    python sample.py "A prompt" --max-new-tokens 64

Each pass reveals the mask whose likeliest token has the highest probability. It has no cache and no batching.
A model with a length head writes exactly that many tokens.
"""

import argparse
import json
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

FOLDER = Path(__file__).parent


def load(export: dict[str, Any]) -> tuple[Any, torch.Tensor]:
    """Return the model, and what an adapter adds to the mask token's embedding."""
    base, offset = str(FOLDER), torch.zeros(())
    if is_adapter := (FOLDER / "adapter_config.json").exists():
        base = json.loads((FOLDER / "adapter_config.json").read_text())["base_model_name_or_path"]
    try:
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
    except ValueError:
        raise SystemExit(
            f"transformers cannot load {base} by itself. Use `dstrain export --merge`."
        ) from None
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    auto = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(base, attn_implementation="eager", dtype=torch.float32)
    if is_adapter:
        import peft

        if rows := export["resized"].get("vocab_size"):
            old = model.config.vocab_size
            model.resize_token_embeddings(rows, mean_resizing=False)
            for module in (model.get_input_embeddings(), model.get_output_embeddings()):
                for table in module.parameters():
                    table.data[old:] = table.data[:old].mean(0)
        if not is_encoder:
            offset = load_file(FOLDER / "dstrain_heads.safetensors")["heads.mask_offset.weight"].float()
        model = peft.PeftModel.from_pretrained(model, str(FOLDER)).merge_and_unload()
    return model.eval(), offset


def logits_of(model: Any, offset: torch.Tensor, ids: torch.Tensor, about: dict[str, Any]) -> torch.Tensor:
    """Return the logits that predict each token of `ids`, under full or block attention."""
    config, position = model.config, torch.arange(len(ids))
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if is_encoder and not about["block_size"]:
        return model(ids[None]).logits[0]
    block = position // (about["block_size"] or len(ids))
    sees = block[:, None] >= block
    window = (getattr(config, "sliding_window", None) or len(ids)) + is_encoder
    near = sees & ((position[:, None] - position).abs() < window)
    full, sliding = (allowed.float().log()[None, None] for allowed in (sees, near))
    mixed = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    table = model.get_input_embeddings()
    embeddings = table(ids) + (ids == about["mask_token_id"])[:, None] * offset * getattr(
        table, "embed_scale", 1
    )
    if config.model_type == "esm":  # given embeddings, it would skip its positions and its token dropout
        embeddings = model.esm.embeddings(ids[None])[0]
    logits = model(
        inputs_embeds=embeddings[None],
        attention_mask={"full_attention": full, "sliding_attention": sliding} if mixed else sliding,
        position_ids=None if is_encoder else position[None],
    ).logits[0]
    return logits.roll(1, 0) if about["shift"] else logits


@torch.no_grad()
def sample(prompt: str, new_tokens: int) -> str:
    """Return the greedy response to one prompt."""
    export = json.loads((FOLDER / "dstrain.json").read_text(encoding="utf-8"))
    about, (model, offset) = export["diffusion"], load(export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)
    mask, size, has_head = about["mask_token_id"], about["block_size"], about["objective"] == "length_head"
    closing = ""
    if tokenizer.chat_template and not has_head:  # as in training
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": "ZqAqz"}]
        text, _, closing = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("ZqAqz")
        given = tokenizer(text.rstrip(" "), add_special_tokens=False).input_ids
    else:
        given = tokenizer(prompt).input_ids[: None if prompt and export["method"]["separator"] else -1]
    ends = [] if has_head else about["end_token_ids"]
    after = about["end_token_ids"][:1] if has_head else [mask] * (-(len(given) + new_tokens) % (size or 1))
    ids, waiting = (
        torch.tensor([*given, *[mask] * new_tokens, *after]),
        list(range(len(given), len(given) + new_tokens)),
    )
    positions = getattr(model.config, "max_position_embeddings", len(ids))
    if "roberta" in model.config.model_type or model.config.model_type in ("camembert", "esm"):
        positions -= model.config.pad_token_id + 1  # their positions start after the padding token's
    if len(ids) > positions:
        raise SystemExit(
            f"This needs {len(ids)} positions, and the model has {positions}. Ask for fewer tokens."
        )
    special = {
        mask,
        *tokenizer.all_special_ids,
        *(i for i, t in tokenizer.added_tokens_decoder.items() if t.special),
    }
    rows = model.config.vocab_size
    usable = {*export["kept_ids"], *given} if export["kept_ids"] else set(range(min(len(tokenizer), rows)))
    # A template may close a response with other special tokens before the one that ends it.
    closers = takewhile(
        lambda token: token not in ends, tokenizer(closing, add_special_tokens=False).input_ids
    )
    allowed = torch.tensor(sorted(usable - special | {*ends, *closers}))

    written: list[int] = []
    while waiting and not set(written) & set(ends):
        end = (waiting[0] // size + 1) * size if size else len(ids)
        places = [place for place in waiting if place < end]
        confidence, best = logits_of(model, offset, ids[:end], about)[places][:, allowed].softmax(1).max(1)
        surest = int(confidence.argmax())
        ids[places[surest]] = allowed[best[surest]]
        waiting.remove(places[surest])
        written = ids[len(given) : waiting[0] if waiting else len(given) + new_tokens].tolist()
    length = next((index for index, token in enumerate(written) if token in ends), len(written))
    text = tokenizer.decode(written[:length], skip_special_tokens=True, clean_up_tokenization_spaces=False)
    text = text.replace(" ", "") if model.config.model_type == "esm" else text
    return (text.partition(about["end_text"])[0] if about["end_text"] else text).strip()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    options = parser.parse_args()
    print(sample(options.prompt, options.max_new_tokens))
