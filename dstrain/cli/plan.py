"""The `dstrain plan` command."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from dstrain.cli import options


def plan(
    config: options.ConfigArgument,
    overrides: options.Overrides = None,
    nodes: options.Nodes = None,
    gpus_per_node: options.GpusPerNode = None,
    gpu_memory: options.GpuMemory = None,
    tasks_per_node: Annotated[int | None, Option(min=1, help="Ranks a node, on CPUs.  [default: 1]")] = None,
    mem: options.Mem = None,
    site: Annotated[str | None, Option(help="YAML with the options above, as for submit.")] = None,
    rehearse: Annotated[
        bool, Option("--rehearse", help="Run rank 0 alone on this machine, and measure its peak memory.")
    ] = False,
    synthetic: options.Synthetic = False,
    prompt_tokens: options.PromptTokens = None,
    response_tokens: options.ResponseTokens = None,
    tflops: Annotated[float | None, Option(min=0, help="What a rank sustains.  [default: 150 a GPU]")] = None,
    bandwidth: Annotated[
        float | None, Option(min=0, help="GB/s into a rank.  [default: 200 in a node, 50 across nodes]")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Say whether a job fits in memory, and how long it will take. Loads no weights."""
    from dstrain.scheduler.site import load_site

    shape = {"nodes": nodes, "gpus_per_node": gpus_per_node, "tasks_per_node": tasks_per_node}
    settings = load_site(site, {**shape, "gpu_memory": gpu_memory, "mem": mem})

    from dstrain.api.plan import plan
    from dstrain.planning.text import page

    result = plan(
        config,
        overrides or (),
        site=settings,
        rehearse=rehearse,
        synthetic=synthetic,
        prompt_tokens=prompt_tokens,
        response_tokens=response_tokens,
        tflops=tflops,
        bandwidth=bandwidth,
    )
    print(json.dumps(asdict(result)) if as_json else page(result))
