"""Measure how fast a config trains."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dstrain.config.arguments import check_at_least, checked
from dstrain.config.loading import ConfigSource, Overrides
from dstrain.distributed.launch import reporting_errors_once, run_job
from dstrain.distributed.worker import Job
from dstrain.errors import UserError
from dstrain.preflight.inputs import open_config


@checked
def bench(
    config: ConfigSource,
    overrides: Overrides = (),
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
    """Time a few training steps, and measure throughput, MFU and peak memory. No run folder is written.

    Args:
        config: A YAML file, a bundled recipe's name, or a dict of the same settings.
        overrides: Settings to change, each as `"section.key=value"` with a YAML value, or a dict such as
            `{"data.train": rows}`.
        ranks: The number of local processes to start. By default one for each GPU, or one without a GPU.
            Under a launcher, leave it out.
        steps: The number of steps to time. It is rounded up to a multiple of `Method.period`.
        warmup: The number of untimed steps before those.
        sweep: Values of `train.micro_batch_tokens` to compare. By default only the config's value is timed.
        synthetic: Use synthetic examples and random weights, so that no data, tokenizer or weights are
            needed.
        prompt_tokens: The length of a synthetic prompt. By default all that `data.max_length` leaves. Setting
            it implies `synthetic`.
        response_tokens: The length of a synthetic response. By default `data.max_response_length`, or a
            quarter of `data.max_length`. Setting it implies `synthetic`.
        trace: A file to write a profile of one step on rank 0 to, in Chrome's trace format.

    Returns:
        The dict that `dstrain bench --json` prints. It has the figures of the fastest micro-batch size, such
        as `micro_batch_tokens`, `tokens_per_s`, `mfu`, `peak_bytes` and `seconds_per_step`. `sweep` has an
        entry for each size that was timed, and `too_large` lists the sizes that do not fit in memory.

    Example:
        >>> result = dstrain.bench("my.yaml", steps=2, sweep=[256, 512])
        >>> [trial["micro_batch_tokens"] for trial in result["sweep"]]
        [256, 512]
    """
    file = Path(trace).expanduser().absolute() if trace else None
    with reporting_errors_once():
        check_at_least(0, prompt_tokens=prompt_tokens, response_tokens=response_tokens)
        if min([steps, warmup, *sweep]) < 1:
            raise UserError("The steps, the warm-up and the sizes of a sweep must each be at least 1.")
        if file and (file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK))):
            raise UserError(
                f"Cannot write the trace to {trace}. Name a file in a folder that you can write to."
            )
    synthetic = bool(synthetic or prompt_tokens or response_tokens)
    with open_config(config, overrides, on_ranks=True) as loaded:
        arguments = {
            "config": loaded.anchored().model_dump(mode="json"),
            "lengths": {"prompt": prompt_tokens, "response": response_tokens} if synthetic else None,
            "sizes": sorted(set(sweep)) or [loaded.train.micro_batch_tokens],
            "warmup": warmup,
            "steps": steps,
            "trace": file and str(file),
        }
        return run_job(Job("dstrain.profiling.benchmark:bench_on_rank", arguments), ranks)
