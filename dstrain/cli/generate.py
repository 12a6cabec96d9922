"""The `dstrain generate` command."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from dstrain.cli import options
from dstrain.cli.exiting import resumable
from dstrain.cli.inference_options import with_inference_options
from dstrain.distributed.identity import is_main_process
from dstrain.errors import UserError


@with_inference_options()
@resumable()
def generate(
    model: Annotated[str, Argument(help=options.MODEL_HELP)],
    prompt: Annotated[str | None, Option(help="One prompt to answer.")] = None,
    source: Annotated[str | None, Option("--input", help="A file of prompts.")] = None,
    output: Annotated[
        str | None, Option(help="The JSON Lines file to write.  [default: standard output]")
    ] = None,
    prefix: Annotated[str | None, Option(help="Infilling: the text before a gap of --length tokens.")] = None,
    suffix: Annotated[str | None, Option(help="Infilling: the text after the gap.")] = None,
    data_options: options.DataOptions = None,
    show_steps: Annotated[
        bool, Option("--show-steps", help="Show the text after each denoising step.")
    ] = False,
    ranks: options.Ranks = None,
    *,
    inference: dict[str, Any],
) -> None:
    """Answer a prompt or every row of a file, or fill in a gap in a text."""
    infills = prefix is not None or suffix is not None
    if infills + (prompt is not None) + (source is not None) != 1 or (source is None and output):
        raise UserError(
            "Give either --prompt TEXT, or --input FILE with --output FILE, "
            "or --prefix TEXT and --suffix TEXT with --length N."
        )
    from dstrain.api.generate import generate, generate_one, infill_one

    inference["keep_steps"] = show_steps
    if source is not None:
        rows = generate(model, options.source(source, data_options), output, ranks=ranks, **inference)
        for row in [] if output else rows:
            print(json.dumps(row, ensure_ascii=False))
    elif prompt is not None and is_main_process():
        answer = generate_one(model, prompt, **inference)
        for number, text in enumerate(answer["steps"], 1):
            print(f"step {number:>2}  {text}")
        print(answer["prediction"])
    elif is_main_process():
        if (length := inference["decoding"].pop("length", None)) is None or show_steps:
            raise UserError(
                "Infilling needs --length N, the gap's number of tokens, and has no --show-steps."
            )
        print(infill_one(model, [prefix or "", length, suffix or ""], **inference))
