"""The `dstrain bench` command, and its table of timings."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer import Option

from dstrain.cli import options
from dstrain.cli.exiting import exiting_on_signal

_GIB = 2**30


def _sizes(text: str) -> str:
    if text and not all(part.strip().isdecimal() and int(part) for part in text.split(",")):
        raise typer.BadParameter("it takes numbers of tokens, such as 2048,4096,8192.")
    return text


def bench(
    config: options.ConfigArgument,
    overrides: options.Overrides = None,
    ranks: options.Ranks = None,
    steps: Annotated[int, Option(min=1, help="Steps to time.")] = 5,
    warmup: Annotated[int, Option(min=1, help="Steps before those, which are not timed.")] = 2,
    sweep: Annotated[
        str,
        Option(metavar="N,N,...", callback=_sizes, help="Values of train.micro_batch_tokens to compare."),
    ] = "",
    synthetic: options.Synthetic = False,
    prompt_tokens: options.PromptTokens = None,
    response_tokens: options.ResponseTokens = None,
    trace: Annotated[
        str | None,
        Option(metavar="FILE", help="Write a profile of one step, for Perfetto or chrome://tracing."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Time a few training steps: tokens/s, MFU, peak memory and where the time goes. Saves no run."""
    from dstrain.api.bench import bench
    from dstrain.distributed.identity import is_main_process

    with exiting_on_signal():
        result = bench(
            config,
            overrides or (),
            ranks=ranks,
            steps=steps,
            warmup=warmup,
            sweep=[int(size) for size in sweep.split(",") if size],
            synthetic=synthetic,
            prompt_tokens=prompt_tokens,
            response_tokens=response_tokens,
            trace=trace,
        )
    if is_main_process():
        print(json.dumps(result) if as_json else "\n".join(_lines(result)))


def _lines(result: dict[str, Any]) -> Iterator[str]:
    device, step = result["hardware"]["gpu"] or result["hardware"]["cpu"], result["seconds_per_step"]
    yield f"{result['model']}, {result['method']}, {result['precision']}: {result['ranks']} x {device}"
    yield f"  tokens/s     {result['tokens_per_s']:,.0f}, at {result['tokens_per_step']:,.0f} a step"
    rate = result["matmul_flops_per_s"] / 1e12
    yield f"  MFU          {result['mfu']:.1%} of a measured {rate:.3g} TFLOP/s"
    yield f"  peak memory  {result['peak_bytes'] / _GIB:.2f} GiB a rank"
    yield f"  padding      {result['padding_share']:.1%}"
    yield f"  a step       {step:.3f} s"
    for phase, seconds in result["seconds"].items():
        yield f"    {phase:<11}{seconds:.3f} s  {seconds / step:4.0%}"
    gathered, rounds = result["gathered_bytes_per_step"] / _GIB, result["micro_batches_per_step"]
    yield f"  gathers      {result['gathers_per_step']:,.0f} a step, of {gathered:.3g} GiB in all"
    yield f"  waits        {result['waits_per_step']} a step for the device, with {rounds:.3g} micro-batches"
    yield f"  host time    {result['host_seconds_per_step']:.3f} s a step"
    if len(result["sweep"]) + len(result["too_large"]) > 1:
        yield "\nmicro_batch_tokens    tokens/s    peak GiB"
        for trial in result["sweep"]:
            size, peak = trial["micro_batch_tokens"], trial["peak_bytes"] / _GIB
            yield f"{size:>18}{trial['tokens_per_s']:>12,.0f}{peak:>12.2f}"
        yield from (f"{size:>18}    does not fit" for size in result["too_large"])
        yield f"The best is train.micro_batch_tokens={result['micro_batch_tokens']}."
