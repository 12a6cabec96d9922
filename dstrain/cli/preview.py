"""The `dstrain preview` command."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from dstrain.cli import options


def preview(
    config: options.ConfigArgument,
    overrides: options.Overrides = None,
    examples: Annotated[int, Option(min=0, help="Examples to show, from each source in turn.")] = 3,
    full: Annotated[bool, Option("--full", help="Show long examples whole.")] = False,
    ranks: Annotated[int, Option(min=1, help="Work out the packing for this many ranks.")] = 1,
    as_json: options.AsJson = False,
    accept_changes: Annotated[
        bool, Option("--accept-changes", help="Go on although the run in `output` differs from this one.")
    ] = False,
) -> None:
    """Show what would be trained on: examples, their loss weights and statistics. Loads no weights."""
    from dstrain.api.preview import preview
    from dstrain.cli.preview_page import print_preview

    found = preview(config, overrides or (), examples=examples, ranks=ranks, accept_changes=accept_changes)
    if as_json:
        print(json.dumps(asdict(found)))
    else:
        print_preview(found, full)
