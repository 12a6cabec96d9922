"""Run the tasks of lm-evaluation-harness."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dstrain.config.arguments import as_type, checked
from dstrain.distributed.launch import reporting_errors_once
from dstrain.distributed.worker import gc_paused
from dstrain.extras import require
from dstrain.inference.harness.settings import HarnessSettings

if TYPE_CHECKING:
    from dstrain.inference.replicas import Loaded


@checked
def lm_eval(
    model: "str | Path | Loaded",
    tasks: str | Sequence[str | Mapping[str, Any]],
    *,
    ranks: int | None = None,
    **options: Any,
) -> dict[str, dict[str, float | None]]:
    """Score a model on tasks of [lm-evaluation-harness](lm-eval.md). It needs `dstrain[lm-eval]`.

    Args:
        model: An exported folder, an adapter, a run folder, a library of experts, a Hub name, or a model from
            `dstrain.load`.
        tasks: Names of tasks, groups and tags, patterns such as `arc_*`, YAML files, or a task's config as a
            dict. One string may have several names, with commas between them.
        ranks: The number of local processes, each with a full copy of the model. By default one for each GPU.
            A single rank, or a loaded model, runs in this process. Under a launcher, leave it out.
        **options: The [options of the command](lm-eval.md#options) (`include_path`, `limit`, `num_fewshot`,
            `apply_chat_template`, `system_instruction`, `fewshot_as_multiturn`, `max_length`, `fewshot_seed`,
            `task_seed`, `bootstrap_iters`, `confirm_run_unsafe_code`, `output`, `log_samples`), and the
            fields of `Inference` (`checkpoint`, `decoding`, `precision`, `batch_tokens`, `draws`, `route`,
            `queries`, `expert`).

    Returns:
        For each task and group, its scores by metric, on the harness's scale. A diffusion model's likelihoods
        are lower bounds. Under a launcher, ranks other than 0 get an empty dict.

    Example:
        >>> task = {
        ...     "task": "de_en",
        ...     "dataset_path": "json",
        ...     "dataset_kwargs": {"data_files": {"test": "test.jsonl"}},
        ...     "test_split": "test",
        ...     "doc_to_text": "prompt",
        ...     "doc_to_target": "response",
        ...     "generation_kwargs": {"until": ["."]},
        ...     "metric_list": [{"metric": "exact_match"}],
        ... }
        >>> dstrain.lm_eval("runs/de-en", [task], decoding={"steps": 4})
        {'de_en': {'exact_match': 1.0, 'exact_match_stderr': 0.0}}
    """
    with reporting_errors_once():
        require("lm-eval", "lm-eval")
        with gc_paused():
            from dstrain.inference.harness.running import run_harness
            from dstrain.inference.replicas import Inference, Loaded, run_on_replicas

        model = as_type(model, str | Path | Loaded, "model")
        given = Inference.model_fields.keys() & options.keys()
        inference = Inference.parse({key: options.pop(key) for key in given})
        if isinstance(tasks, str):
            tasks = list(filter(None, map(str.strip, tasks.split(","))))
        settings = HarnessSettings.parse({"tasks": tasks, **options})
    return run_on_replicas(run_harness, {"values": settings.model_dump(mode="json")}, model, inference, ranks)
