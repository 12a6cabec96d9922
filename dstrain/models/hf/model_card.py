"""The README.md of an export: where the model comes from, and how to load it."""

import re
from pathlib import Path

import yaml

from dstrain.models.hf.architecture import load_architecture
from dstrain.models.hf.export_info import ExportInfo
from dstrain.models.hf.hub import is_adapter, read_adapter_config

SAMPLE_SCRIPT = "sample.py"
_WITH_THE_SCRIPT = [
    f"It is a diffusion model, which the `generate` of transformers cannot decode. Without dstrain, use "
    f"`{SAMPLE_SCRIPT}`, which reads the objective, shift, block size and mask token from `dstrain.json`:",
    f'```sh\npython PATH/{SAMPLE_SCRIPT} "A prompt" --max-new-tokens 16\n```',
    "An adapter also needs peft, and a base model that loads without remote code.",
]
_TEXT_ONLY = "It is only the text model of its multimodal base, and reads no pictures or sound."


def model_card(folder: Path, family: str, info: ExportInfo) -> str:
    """Return the README's text for an export whose model files are already in `folder`.

    Cards get shared, so local paths are cut to their last part.
    """
    base, method = info.base_model, info.method
    kind = export_kind(folder)
    header: dict[str, object] = {"tags": ["dstrain"]}
    if kind != "bottleneck":
        header["library_name"] = "peft" if kind == "lora" else "transformers"
    if not Path(base).is_absolute():
        header["base_model"] = base
    facts = {"base_model": short_name(base), "method": method, "max_length": info.max_length}
    if info.merged_from:
        facts["merged_from"] = [{short_name(name): weight} for name, weight in info.merged_from]
        facts |= info.merge.model_dump(exclude_none=True) if info.merge else {}
    else:
        facts |= {"steps": info.step, **(info.training or {})}
    what = {"whole": "model", "lora": "LoRA adapter", "bottleneck": "bottleneck adapter"}[kind]
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# A {what} {'merged' if info.merged_from else 'trained'} with dstrain",
        "The licences of its base model and of its data may apply to it.",
        *([_TEXT_ONLY] if kind == "whole" and "text_model_of" in facts else []),
        "## How it was made",
        _fenced("yaml", yaml.safe_dump(facts, sort_keys=False, allow_unicode=True)),
        "## How to load it",
        _fenced("python", 'import dstrain\n\nmodel = dstrain.load("PATH")\nmodel.generate(["A prompt"])\n'),
        *(_WITH_THE_SCRIPT if (folder / SAMPLE_SCRIPT).exists() else _without_dstrain(folder, family, info)),
    ]
    return "\n\n".join(sections) + "\n"


def short_name(name: str) -> str:
    """Return the last part of an absolute path, and any other name as it is.

    Example:
        >>> short_name("/data/models/xlmr"), short_name("google/t5-v1_1-base")
        ('xlmr', 'google/t5-v1_1-base')
    """
    return Path(name).name if Path(name).is_absolute() else name


def export_kind(folder: Path) -> str:
    """Return what an export holds: `whole`, `lora` or `bottleneck`."""
    if not is_adapter(folder):
        return "whole"
    return "bottleneck" if "bottleneck" in read_adapter_config(folder) else "lora"


def _without_dstrain(folder: Path, family: str, info: ExportInfo) -> list[str]:
    """Return the card's paragraphs on loading the export with transformers or peft alone."""
    kind = export_kind(folder)
    if kind == "bottleneck":
        return ["Neither transformers nor peft has bottleneck adapters, so only dstrain loads it."]
    auto = "AutoModelFor" + {"masked": "MaskedLM", "causal": "CausalLM", "seq2seq": "Seq2SeqLM"}[family]
    if kind == "lora" and (whole := load_architecture(str(folder)).multimodal):
        auto = whole.auto_class
    sets_stops = kind == "lora" and family != "masked"
    code = f"from transformers import {auto}, AutoTokenizer{', GenerationConfig' * sets_stops}\n\n"
    code += 'tokenizer = AutoTokenizer.from_pretrained("PATH")\n'
    if kind == "lora":
        code = f"from peft import PeftConfig, PeftModel\n{code}"
        code += 'base = PeftConfig.from_pretrained("PATH").base_model_name_or_path\n'
        code += f"model = {auto}.from_pretrained(base)\n"
        if rows := info.resized.get("vocab_size"):
            code += f"model.resize_token_embeddings({rows})\n"
        if sets_stops:  # peft would keep the base model's
            code += 'model.generation_config = GenerationConfig.from_pretrained("PATH")\n'
        code += 'model = PeftModel.from_pretrained(model, "PATH")\n'
    else:
        code += f'model = {auto}.from_pretrained("PATH")\n'
    limit = ", which gives a masked LM but no decoder that writes with it" if family == "masked" else ""
    return [f"Without dstrain{limit}:", _fenced("python", code)]


def _fenced(language: str, text: str) -> str:
    """Wrap `text` in a Markdown code fence that is longer than any in it, since it may be a user's."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
