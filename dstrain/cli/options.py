"""Arguments and options that several commands share."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from dstrain.config.data import Source

ConfigArgument = Annotated[str, Argument(metavar="CONFIG", help="A YAML file, or a bundled recipe's name.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[section.key=value]...", help="Settings to change. Values are YAML.")
]
Vary = Annotated[
    list[str] | None,
    Option("--vary", metavar="KEY=A,B", help="A setting of a sweep, and its values. Can be repeated."),
]
Seeds = Annotated[
    int | None, Option(min=1, help="Runs of each combination, with seeds from train.seed on.  [default: 1]")
]
RunArgument = Annotated[str, Argument(metavar="RUN", help="A run folder.")]
MODEL_HELP = "An exported folder, a run folder, a library of experts or a Hub name."
Ranks = Annotated[int | None, Option(help="Local processes to start.  [default: one per GPU, else 1]")]
DataOptions = Annotated[
    list[str] | None,
    Option("--data-option", metavar="KEY=VALUE", help="How to read the data, such as columns.prompt=text."),
]
Limit = Annotated[int | None, Option(min=1, help="Score only the first rows.")]
Draws = Annotated[
    int | None, Option(min=1, help="Noised copies of a response, for its ELBO.  [default: 128]")
]
Resamples = Annotated[
    int | None, Option(min=40, help="Resamples of the rows. It implies --bootstrap.  [default: 1000]")
]
_INSTRUCTIONS_HELP = "What goes before a task's instance, such as positives=1 or definition=false."
Instructions = Annotated[
    list[str] | None, Option("--instructions", metavar="KEY=VALUE", help=_INSTRUCTIONS_HELP)
]
_TEMPLATE_HELP = (
    "Build the prompt from the row's fields: 'Translate: {prompt}'. Repeat it to compare several."
)
Templates = Annotated[list[str] | None, Option("--template", help=_TEMPLATE_HELP)]
Shots = Annotated[int, Option(min=0, help="Solved rows to put before each prompt.")]
ShotsFrom = Annotated[str | None, Option(help="The file of those rows.  [default: the other rows of --data]")]
ShotSeed = Annotated[int, Option(help="The seed that chooses those rows.")]
AllExperts = Annotated[
    bool, Option("--all-experts", help="A library: also score every expert on every task.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
AcceptChanges = Annotated[
    bool, Option("--accept-changes", help="Continue a run although its config or data has changed.")
]
Nodes = Annotated[int | None, Option(min=1, help="Nodes in the job.  [default: 1]")]
GpusPerNode = Annotated[
    int | None, Option(min=0, help="Each GPU gets a rank. 0 for a job on CPUs.  [default: 1]")
]
Mem = Annotated[str | None, Option("--mem", "--memory", help="Memory a node, such as 480G.")]
GpuMemory = Annotated[
    float | None, Option(metavar="GIB", help="Memory of each GPU.  [default: this machine's, else 80]")
]
Synthetic = Annotated[
    bool, Option("--synthetic", help="Use synthetic examples. Needs no data, tokenizer or weights.")
]
PromptTokens = Annotated[
    int | None, Option(min=1, help="Prompt tokens of a synthetic example.  [default: all that fit]")
]
ResponseTokens = Annotated[
    int | None, Option(min=1, help="Its response tokens.  [default: a quarter of data.max_length]")
]


def source(path: str, data_options: list[str] | None) -> "Source":
    """Build a `Source` from a path and the KEY=VALUE words of `--data-option`."""
    from dstrain.config.data import source_with
    from dstrain.config.loading import parse_assignments

    return source_with(path, parse_assignments(data_options or ()))
