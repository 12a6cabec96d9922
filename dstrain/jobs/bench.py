"""Measure how fast a config trains."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dstrain.cluster.importing import importing
from dstrain.cluster.launch import refusing_once, run_job
from dstrain.cluster.rank import Job
from dstrain.config.loading import ConfigSource, load_config
from dstrain.config.schema import Config
from dstrain.errors import UserError

if TYPE_CHECKING:
    from dstrain.cluster.ranks import Ranks


def bench(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    *,
    ranks: int | None = None,
    steps: int = 5,
    warmup: int = 2,
    sweep: Sequence[int] = (),
    synthetic: bool = False,
    prompt_tokens: int | None = None,
    response_tokens: int | None = None,
    trace: str | Path | None = None,
) -> dict[str, Any]:
    """What `dstrain bench --json` prints. `sweep` holds values of `train.micro_batch_tokens` to compare.

    `trace` is a file for a profile of one step on rank 0, in Chrome's format.
    """
    file = Path(trace).expanduser().absolute() if trace else None
    with refusing_once():
        loaded = load_config(config, overrides).anchored()
        if min([steps, warmup, *sweep]) < 1:
            raise UserError("The steps, the warm-up and the sizes of a sweep must each be at least 1.")
        if file and (file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK))):
            raise UserError(
                f"Cannot write the trace to {trace}. Name a file in a folder that you can write to."
            )
    made_up = synthetic or prompt_tokens or response_tokens
    arguments = {
        "config": loaded.model_dump(mode="json"),
        "lengths": {"prompt": prompt_tokens, "response": response_tokens} if made_up else None,
        "sizes": sorted(set(sweep)) or [loaded.train.micro_batch_tokens],
        "warmup": warmup,
        "steps": steps,
        "trace": file and str(file),
    }
    return run_job(Job(f"{__name__}:bench_on_rank", arguments), ranks)


def bench_on_rank(
    ranks: "Ranks", config: dict[str, Any], lengths: dict[str, Any] | None, **extent: Any
) -> dict[str, Any]:
    with importing():  # only the ranks pay for importing PyTorch
        from dstrain.planning.stand_ins import Lengths
        from dstrain.timing.benchmark import run_benchmark

    return asdict(
        run_benchmark(Config.parse(config), Lengths(**lengths) if lengths else None, ranks, **extent)
    )
