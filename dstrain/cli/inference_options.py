"""The options of every command that runs a model. A decoding option left out keeps the model's own value."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Option

from dstrain.config.experts import QUERIES

Command = Callable[..., None]

_CHECKPOINT_HELP = "A run: a step, best, or for evaluate all.  [default: the latest]"
_ROUTING = {
    "checkpoint": (Annotated[str | None, Option(metavar="STEP", help=_CHECKPOINT_HELP)], None),
    "route": (Annotated[str, Option(help="A library: retrieve an expert by task, or by row.")], "task"),
    "queries": (Annotated[int, Option(min=1, help="A library: how many of a task's rows vote.")], QUERIES),
    "expert": (Annotated[str | None, Option(help="A library: skip retrieval, and use this expert.")], None),
}
_RUNNING = {
    "precision": (Annotated[str, Option(help="bf16 or fp32; auto is bf16 where the GPU has it.")], "auto"),
    "batch_tokens": (Annotated[int, Option(min=1, help="Most tokens in one pass. It bounds memory.")], 4096),
}
_DECODING: dict[str, tuple[type, str]] = {
    "steps": (int, "Diffusion and cmlm: passes in all.  [default: 10 with a length head, else one a token]"),
    "length": (int, "Diffusion and cmlm: write exactly this many tokens."),
    "gold_length": (bool, "Diffusion and cmlm: use the length of each row's response."),
    "schedule": (str, "With a length head: cosine or linear.  [default: cosine; for cmlm, linear]"),
    "length_beams": (int, "With a length head: lengths to try.  [default: 3]"),
    "max_new_tokens": (int, "Without a length head: the longest response.  [default: 256; on a canvas, 128]"),
    "block_size": (int, "Canvas and block models: write blocks of this many tokens, from left to right."),
    "remasking": (
        str,
        "Canvas and block models: rank by confidence (the default), margin, entropy or random.",
    ),
    "threshold": (float, "Canvas and block models: also reveal every token that is at least this likely."),
    "guidance": (float, "Canvas and block models: the scale of classifier-free guidance.  [default: 0]"),
    "kv_cache": (str, "none; prefix or dual (approximate) on a canvas; block (exact) for a block model."),
    "end_tokens": (str, "Canvas and block models: ranked as any other token (the default), last, or banned."),
    "mbr": (int, "Canvas and block models: draw this many samples, and keep the most typical."),
    "beams": (int, "Causal and seq2seq models: the width of a beam search.  [default: 1]"),
    "top_p": (float, "Without a length head: sample within this share of the probability."),
    "top_k": (int, "Without a length head: sample among this many of the likeliest tokens."),
    "temperature": (float, "Above 0, sample instead of taking the likeliest token."),
    "seed": (int, "Decides the samples.  [default: 0]"),
}


def with_inference_options(routing: bool = True) -> Callable[[Command], Command]:
    """Return a decorator that gives a command the precision, batch size and decoding options.

    The options replace the command's `inference` parameter, through which it receives them as one dict.
    `routing` adds the options that choose among a run's checkpoints, or a library's experts.
    """
    shared = _RUNNING | (_ROUTING if routing else {})
    decoding = {name: (_optional(name, *entry), None) for name, entry in _DECODING.items()}
    added = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        for name, (annotation, default) in (shared | decoding).items()
    ]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**arguments: Any) -> None:
            given = {name: value for name in _DECODING if (value := arguments.pop(name)) is not None}
            inference = {name: arguments.pop(name) for name in shared} | {"decoding": given}
            command(**arguments, inference=inference)

        own = [one for name, one in signature(command).parameters.items() if name != "inference"]
        run.__signature__ = Signature([*own, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *added]}
        return run

    return decorate


def _optional(name: str, kind: type, text: str) -> Any:
    return Annotated[kind | None, Option(f"--{name.replace('_', '-')}", help=text)]


def without_defaults(inference: dict[str, Any]) -> dict[str, Any]:
    """Return those of a command's `inference` options that the user has changed."""
    defaults = {name: default for name, (_, default) in (_RUNNING | _ROUTING).items()} | {"decoding": {}}
    return {name: value for name, value in inference.items() if value != defaults[name]}
