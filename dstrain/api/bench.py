"""Measure how fast a config trains."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from dstrain.config.loading import ConfigSource, load_config
from dstrain.distributed.launch import reporting_errors_once, run_job
from dstrain.distributed.worker import Job
from dstrain.errors import UserError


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
    with reporting_errors_once():
        loaded = load_config(config, overrides).anchored()
        if min([steps, warmup, *sweep]) < 1:
            raise UserError("The steps, the warm-up and the sizes of a sweep must each be at least 1.")
        if file and (file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK))):
            raise UserError(
                f"Cannot write the trace to {trace}. Name a file in a folder that you can write to."
            )
    synthetic = bool(synthetic or prompt_tokens or response_tokens)
    arguments = {
        "config": loaded.model_dump(mode="json"),
        "lengths": {"prompt": prompt_tokens, "response": response_tokens} if synthetic else None,
        "sizes": sorted(set(sweep)) or [loaded.train.micro_batch_tokens],
        "warmup": warmup,
        "steps": steps,
        "trace": file and str(file),
    }
    return run_job(Job("dstrain.profiling.benchmark:bench_on_rank", arguments), ranks)
