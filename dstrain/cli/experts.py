"""The `dstrain experts` commands: train, list, add, remove, route and merge."""

import json
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

from dstrain.cli import options
from dstrain.cli.exiting import exiting_on_signal
from dstrain.cli.inference_options import with_inference_options
from dstrain.config.experts import DENSITIES, KEYS, QUERIES, TRIALS
from dstrain.errors import UserError

experts = typer.Typer(
    help="Train a library of experts, retrieve the right one, and merge them.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

LibraryArgument = Annotated[str, Argument(metavar="LIBRARY", help="A library's folder.")]


@experts.command()
def train(
    config: options.ConfigArgument,
    overrides: options.Overrides = None,
    ranks: options.Ranks = None,
    index: Annotated[
        int | None, Option(min=0, help="Train only the config's expert of this number, from 0.")
    ] = None,
    stride: Annotated[
        int | None, Option(min=1, metavar="N", help="With --index, also train every Nth expert after it.")
    ] = None,
    accept_changes: Annotated[
        bool,
        Option("--accept-changes", help="Remake out-of-date experts, and continue a changed unfinished one."),
    ] = False,
) -> None:
    """Train an expert for each task into the config's output folder, or continue an unfinished library."""
    from dstrain.api.train import train_experts
    from dstrain.distributed.identity import is_main_process

    with exiting_on_signal():
        outcome = train_experts(
            config, overrides or (), ranks=ranks, index=index, stride=stride, accept_changes=accept_changes
        )
    if is_main_process():
        counts = len(outcome.trained), len(outcome.skipped), len(outcome.unfinished)
        print("Experts: {} trained, {} already there, {} unfinished.".format(*counts), file=sys.stderr)
    if outcome.signal:
        raise typer.Exit(128 + outcome.signal)
    if is_main_process():
        print(outcome.library)


@experts.command("list")
def list_experts(library: LibraryArgument, as_json: options.AsJson = False) -> None:
    """Show a library's base model, its embedder and its experts."""
    from dstrain.experts.library import open_library
    from dstrain.training.progress import printable

    found = open_library(library)
    base, embedder, unfinished = found.manifest.base.name, found.manifest.embedder.name, found.unfinished()
    rows = [
        expert.model_dump(include={"name", "kind", "keys", "examples"})
        | {"folder": str(found.folder(expert.name))}
        for expert in found.experts()
    ]
    if as_json:
        listing = {"base": base, "embedder": embedder, "experts": rows, "unfinished": unfinished}
        print(json.dumps(listing, ensure_ascii=False))
        return
    print(f"Base: {base}\nEmbedder: {embedder}\n{'kind':<12}{'examples':>8}{'keys':>6}  name")
    for row in rows:
        print(f"{row['kind']:<12}{row['examples'] or '':>8}{row['keys']:>6}  {printable(row['name'])}")
    for name in unfinished:
        print(f"{'unfinished':<28}{printable(name)}")


@experts.command()
def add(
    library: LibraryArgument,
    model: Annotated[str, Argument(help="A peft adapter, an exported folder, a run folder or a Hub name.")],
    data: Annotated[str, Option(help="Prompts of its task, for the retrieval keys.")],
    name: Annotated[str | None, Option(help="[default: the task of the rows]")] = None,
    data_options: options.DataOptions = None,
    keys: Annotated[int, Option(min=1, help="How many of the prompts become keys.")] = KEYS,
    base: Annotated[str | None, Option(help="For a new library.  [default: the model's own base]")] = None,
    embedder: Annotated[str | None, Option(help="For a new library.  [default: all-MiniLM-L6-v2]")] = None,
    replace: Annotated[bool, Option("--replace", help="Take the place of an expert of that name.")] = False,
) -> None:
    """Copy a finished model or adapter into a library, which is made if there is none."""
    from dstrain.api.experts import add_expert
    from dstrain.experts.library import library_at

    source = options.source(data, data_options)
    expert = add_expert(
        library, model, source, name=name, keys=keys, base=base, embedder=embedder, replace=replace
    )
    print(library_at(library).folder(expert.name))


@experts.command()
def remove(library: LibraryArgument, names: Annotated[list[str], Argument(metavar="NAME...")]) -> None:
    """Delete experts, with their runs."""
    from dstrain.experts.library import open_library

    open_library(library).remove(*names)


@experts.command()
def route(
    library: LibraryArgument,
    data: Annotated[str, Option(help="Rows with a prompt. They need no response.")],
    data_options: options.DataOptions = None,
    queries: Annotated[int, Option(min=1, help="How many rows vote.")] = QUERIES,
) -> None:
    """Print the expert that retrieval chooses, and the votes, as one JSON object."""
    from dstrain.api.experts import route

    print(json.dumps(route(library, options.source(data, data_options), queries=queries), ensure_ascii=False))


@experts.command()
@with_inference_options(routing=False)
def merge(
    models: Annotated[
        list[str], Argument(metavar="A B...", help="Models or adapters, of one kind and base.")
    ],
    output: Annotated[str, Option(help="A new folder.")],
    weights: Annotated[
        str | None, Option(help="One for each, such as 1,1.  [default: 1/N each; for ties, 1 each]")
    ] = None,
    algorithm: Annotated[str, Option(help="linear, ties or dare. --seed decides dare's masks.")] = "linear",
    density: Annotated[
        float | None,
        Option(
            help="The share of each task vector to keep.  "
            "[default: {ties} for ties, {dare} for dare]".format_map(DENSITIES)
        ),
    ] = None,
    base: Annotated[
        str | None, Option(help="The model that they were tuned from.  [default: theirs]")
    ] = None,
    library: Annotated[str | None, Option(help="A and B are the names of this library's experts.")] = None,
    dtype: Annotated[
        str | None, Option(help="fp32, bf16 or fp16.  [default: A's; for adapters, fp32]")
    ] = None,
    search: Annotated[str | None, Option(help="Validation rows on which to search the weights.")] = None,
    data_options: options.DataOptions = None,
    metric: Annotated[str, Option(help="What the search goes by: any metric of `evaluate`.")] = "loss",
    trials: Annotated[int, Option(min=1, help="The most sets of weights to try.")] = TRIALS,
    limit: Annotated[int | None, Option(min=1, help="Search on only the first rows.")] = None,
    *,
    inference: dict[str, Any],
) -> None:
    """Merge experts by a weighted sum of their task vectors, TIES or DARE, and print the weights as JSON."""
    numbers = None if weights is None else _numbers(weights)
    from dstrain.api.merge import merge

    result = merge(
        list(models),
        output,
        weights=numbers,
        algorithm=algorithm.strip().lower(),
        density=density,
        seed=inference["decoding"].get("seed", 0),
        base=base,
        library=library,
        dtype=dtype,
        search=options.source(search, data_options) if search else None,
        metric=metric.strip().lower(),
        trials=trials,
        limit=limit,
        **inference,
    )
    print(json.dumps(result, ensure_ascii=False))


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise UserError(
            f"--weights is '{text}', but it must be numbers with commas, such as 1,0.5."
        ) from None
