"""Score a model, or its saved predictions."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from dstrain.config.arguments import as_type, check_at_least, checked
from dstrain.data.memory.files import RowFiles
from dstrain.data.memory.sources import Data, source_of
from dstrain.data.reading import read_examples
from dstrain.distributed.launch import reporting_errors_once
from dstrain.errors import UserError
from dstrain.evaluation.answers import Answer, required_fields
from dstrain.evaluation.functions import Metrics, split_metrics
from dstrain.evaluation.saved_answers import SavedAnswers
from dstrain.evaluation.settings import EvaluationSettings
from dstrain.evaluation.summary import resample_count, summarise
from dstrain.preflight.inputs import check_ranks_agree

if TYPE_CHECKING:  # scoring a file needs no PyTorch
    from dstrain.inference.replicas import Loaded


DEFAULT_METRICS = ("bleu", "chrf")


@checked
def evaluate(
    model: "str | Path | Loaded",
    data: Data,
    metrics: Metrics = DEFAULT_METRICS,
    *,
    ranks: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Run a model on a test set, and score its predictions or likelihoods.

    Args:
        model: An exported folder, an adapter, a run folder, a library of experts, a Hub name, or a model from
            `dstrain.load`.
        data: The rows to score, each with a prompt and a response: a file, a glob, a folder, a Hub name, a
            `Source` or [rows in memory](from-python.md).
        metrics: Any of `bleu`, `bleu_uncased`, `bleu_2`, `bleu_2_uncased`, `chrf`, `rouge_1`, `rouge_2`,
            `rouge_l`, `exact_match`, `number_match`, `distinct_2`, `accuracy`, `accuracy_norm`, `loss` and
            `elbo`, and any [functions](from-python.md#metrics-of-your-own) of `(predictions, references)`.
        ranks: The number of local processes, each with a full copy of the model. By default one for each GPU.
            A single rank, or a loaded model, runs in this process. Under a launcher, leave it out.
        **options: The fields of `EvaluationSettings` (`limit`, `templates`, `shots`, `shots_from`,
            `shot_seed`, `instructions`, `per_task`, `per_category`, `all_experts`, `bootstrap`, `output`,
            `reuse`) and of `Inference` (`checkpoint`, `decoding`, `precision`, `batch_tokens`, `keep_steps`,
            `draws`, `route`, `queries`, `expert`).

    Returns:
        The scores, keyed by metric. `elbo` adds `elbo_stderr`. `per_task` adds `tasks` and `task_mean`, and
        `per_category` adds `categories` and `category_mean`. Several `templates` add `templates` and
        `spread`. `all_experts` adds `experts`, `routes`, `retrieved`, `best_single`, `best_expert` and
        `oracle`. `bootstrap` adds `intervals`. If rows were too long for the model, `truncated` counts them.
        With `checkpoint="all"`, `checkpoints` has such a dict for each step, and `skipped` says why any is
        missing. Under a launcher, ranks other than 0 get an empty dict.

    Example:
        >>> dstrain.evaluate("runs/de-en", "test.jsonl", ["exact_match"], decoding={"steps": 4}, limit=200)
        {'exact_match': 100.0}
        >>> dstrain.evaluate("runs/de-en", "test.jsonl", ["exact_match"], bootstrap=True, reuse=True)
        {'exact_match': 100.0, 'intervals': {'exact_match': [100.0, 100.0]}}
        >>> def words(predictions, references):
        ...     return sum(len(text.split()) for text in predictions) / len(predictions)
        >>> dstrain.evaluate("runs/de-en", [{"prompt": "rot oder blau", "response": "red or blue"}], [words])
        {'words': 3.0}
    """
    with RowFiles() as files:
        with reporting_errors_once():
            names, functions = split_metrics(metrics)
            required_fields(names)
            from dstrain.inference.evaluation import evaluate_rows, final_scores, reused_result
            from dstrain.inference.replicas import Inference, Loaded, run_on_replicas, starts_ranks

            model = as_type(model, str | Path | Loaded, "model")
            model = model if isinstance(model, Loaded) else str(model)
            given = Inference.model_fields.keys() & options.keys()
            inference = Inference.parse({key: options.pop(key) for key in given})
            if not isinstance(shots := options.get("shots_from"), str | Path | None):
                options["shots_from"] = source_of(shots, "shots_from", files)
            options |= {"data": source_of(data, "data", files), "has_functions": bool(functions)}
            settings = EvaluationSettings.parse({"metrics": names, **options})
        result = None
        if not isinstance(model, Loaded):
            check_ranks_agree(files)
            if settings.reuse and starts_ranks(ranks):
                result = reused_result(model, inference, settings)
        arguments = {"values": settings.model_dump(mode="json")}
        result = result or run_on_replicas(evaluate_rows, arguments, model, inference, ranks)
    return final_scores(result, model, inference, settings, functions) if result else {}


@checked
def evaluate_predictions(
    predictions: Data,
    metrics: Metrics = DEFAULT_METRICS,
    *,
    limit: int | None = None,
    per_task: bool = False,
    per_category: bool = False,
    bootstrap: bool | int = False,
) -> dict[str, Any]:
    """Score saved predictions, without loading a model.

    Args:
        predictions: A file that `dstrain.generate` or `dstrain.evaluate` wrote, a `Source` for it, or
            rows in memory that each have a `prediction`, as `dstrain.generate` returns them.
        metrics: Names and functions, as for `dstrain.evaluate`. `loss`, `elbo` and the accuracies need a
            file that `dstrain.evaluate` wrote with those metrics, since they read saved likelihoods.
        limit: Score only this many rows, from the start.
        per_task: Add each task's scores as `tasks`, and their mean as `task_mean`.
        per_category: Add each category's scores as `categories`, and their mean as `category_mean`.
        bootstrap: Add 95% `intervals`, from this many resamples of the rows. True means 1,000.

    Returns:
        The scores, keyed by metric.

    Example:
        >>> from dstrain.api.evaluate import evaluate_predictions
        >>> rows = dstrain.generate("runs/de-en", "test.jsonl", "predictions.jsonl")
        >>> evaluate_predictions("predictions.jsonl", ["exact_match", "rouge_l"])
        {'exact_match': 100.0, 'rouge_l': 100.0}
    """
    names, functions = split_metrics(metrics)
    required_fields([*names, *functions])
    check_at_least(1, limit=limit)
    resamples = resample_count(bootstrap)
    with RowFiles() as files:
        source = source_of(predictions, "predictions", files)
        if (newer := SavedAnswers.beside(Path(source.path).expanduser())).exist():
            raise UserError(
                f"The command that writes {source.path} has not finished, so the file is missing or out of "
                f"date. Run that command again, or delete {newer.folder} to give it up."
            )
        examples = list(read_examples(source))[:limit]
        rows = [(Answer.from_row(example, [*names, *functions]), example) for example in examples]
        return summarise([*names, *functions], rows, per_task, per_category, resamples)
