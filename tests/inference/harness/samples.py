"""Tiny tasks and requests, and a way to put requests to a loaded model."""

import yaml
from lm_eval.api.instance import Instance

from dstrain.inference.harness.answering import HarnessReplicas
from dstrain.inference.harness.backend import HarnessInference
from dstrain.inference.harness.lm import DstrainLM
from tests import tiny

ALL = "choice,translate,text"
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{prompt}}:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "translate": {
        "output_type": "generate_until",
        "doc_to_text": "{{prompt}}:",
        "doc_to_target": "response",
        "generation_kwargs": {"until": ["o", "\n"], "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match"}, {"metric": "chrf"}],
    },
    "text": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "response",
        "num_fewshot": 0,
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
}


def write_tasks(folder):
    rows = tiny.make_rows(5, longest=4)
    for number, row in enumerate(rows):
        row.update(choices=[row["response"], "red dog", "cat"], label=number % 3)
    tiny.write_rows(folder / "rows.jsonl", rows)
    for name in TASKS:
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task(folder, name)))
    return folder


def task(folder, name, **changes):
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    data = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    return {"task": name, **data, **TASKS[name], **changes}


def ask(lm, kind, arguments, rows=None):
    """The responses of an `LM` to a request for each of `arguments`. By default each is a row of its own."""
    rows = rows or range(len(arguments))
    requests = [
        Instance(kind, {}, own, 0, ("task", row, 1)) for own, row in zip(arguments, rows, strict=True)
    ]
    return getattr(lm, kind)(requests)


def as_lm(model, **options):
    return DstrainLM(HarnessReplicas(model, HarnessInference(**options)), model.method)


def responses(results):
    """Every request and response in a file of results with its samples, or in the harness's own."""
    samples = [sample for name in sorted(results["samples"]) for sample in results["samples"][name]]
    return flat([[sample["arguments"][0][0], sample["resps"]] for sample in samples])


def flat(values):
    is_nested = isinstance(values, list | tuple)
    return [leaf for value in values for leaf in flat(value)] if is_nested else [values]
