"""The `dstrain lm-eval` command."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from dstrain.cli import options
from dstrain.cli.exiting import resumable
from dstrain.cli.inference_options import with_inference_options

_TASKS_HELP = "With commas between them: tasks, groups, tags, patterns such as 'arc_*', or YAML files."
_BOOTSTRAP_HELP = "Resamples for the standard error of a metric that is no mean. 0 gives none at all."


@with_inference_options()
@resumable()
def lm_eval(
    model: Annotated[str, Argument(help=options.MODEL_HELP)],
    tasks: Annotated[list[str], Option(help=_TASKS_HELP)],
    include_path: Annotated[str | None, Option(help="A folder with YAML files of further tasks.")] = None,
    limit: Annotated[
        float | None, Option(help="Score only each task's first rows. Below 1, a share.")
    ] = None,
    num_fewshot: Annotated[
        int | None, Option(min=0, help="Solved rows to put before each prompt.  [default: the task's own]")
    ] = None,
    apply_chat_template: Annotated[
        bool, Option("--apply-chat-template", help="Put the prompts through the model's chat template.")
    ] = False,
    system_instruction: Annotated[str | None, Option(help="A system message for every prompt.")] = None,
    fewshot_as_multiturn: Annotated[
        bool, Option(help="With a chat template: make each solved row a pair of turns.")
    ] = True,
    max_length: Annotated[
        int | None, Option(help="The most tokens to read at once.  [default: the model's positions]")
    ] = None,
    draws: Annotated[int, Option(min=1, help="Diffusion and cmlm: noised copies of a text to score.")] = 128,
    fewshot_seed: Annotated[int, Option(help="The seed that chooses the solved rows.")] = 1234,
    task_seed: Annotated[
        int | None, Option(help="For tasks that draw at random.  [default: the harness's seeds]")
    ] = None,
    bootstrap_iters: Annotated[int, Option(min=0, help=_BOOTSTRAP_HELP)] = 1000,
    confirm_run_unsafe_code: Annotated[
        bool,
        Option("--confirm-run-unsafe-code", help="Allow tasks that run the code which the model writes."),
    ] = False,
    output: Annotated[str | None, Option(help="Also save the harness's whole results, as JSON.")] = None,
    log_samples: Annotated[
        bool, Option("--log-samples", help="Add each row's prompt, responses and scores to --output.")
    ] = False,
    ranks: options.Ranks = None,
    *,
    inference: dict[str, Any],
) -> None:
    """Run tasks of lm-evaluation-harness, and print one JSON object of scores keyed by task."""
    from dstrain.api.lm_eval import lm_eval

    scores = lm_eval(
        model,
        ",".join(tasks),
        ranks=ranks,
        include_path=include_path,
        limit=limit,
        num_fewshot=num_fewshot,
        apply_chat_template=apply_chat_template,
        system_instruction=system_instruction,
        fewshot_as_multiturn=fewshot_as_multiturn,
        max_length=max_length,
        draws=draws,
        fewshot_seed=fewshot_seed,
        task_seed=task_seed,
        bootstrap_iters=bootstrap_iters,
        confirm_run_unsafe_code=confirm_run_unsafe_code,
        output=output,
        log_samples=log_samples,
        **inference,
    )
    if scores:  # under a launcher, the other ranks have none
        print(json.dumps(scores, ensure_ascii=False))
