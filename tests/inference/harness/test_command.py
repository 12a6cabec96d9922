"""`dstrain lm-eval` as a whole: runs, libraries, ranks, resuming, and mistakes."""

import json
import random
from pathlib import Path
from unittest import mock

import lm_eval.tasks
import pytest
import yaml
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import TaskIndex
from typer.testing import CliRunner

import dstrain
from dstrain.cli import app
from dstrain.errors import UserError
from dstrain.inference import replicas
from dstrain.inference.harness import tasks as task_loading
from dstrain.inference.harness.answering import HarnessReplicas
from dstrain.runs.evaluations import read_evaluations
from tests import tiny
from tests.experts.samples import ANIMALS, NUMBERS, fill_here, library_config, rows_of
from tests.inference.harness.samples import ALL, responses, task
from tests.launching import train_here


@pytest.fixture(scope="module")
def run(make_config, lm, tmp_path_factory):
    """A block model's run with a LoRA adapter, and checkpoints of the steps 2 and 4."""
    settings = (
        f"model.name={lm('qwen2')}",
        "method={name: diffusion, block_size: 2}",
        "model.adapter={kind: lora}",
    )
    saving = "checkpoint.every_steps=2", "checkpoint.keep=2"
    folder = tmp_path_factory.mktemp("run") / "run"
    train_here(make_config(folder, *settings, *saving))
    return folder


@pytest.fixture(scope="module", autouse=True)
def _few_built_in_tasks():
    """Indexing all of the harness's own tasks takes ten seconds."""
    own, files_in = Path(lm_eval.tasks.__file__).parent, TaskIndex._iter_yaml_files

    def few(root):
        folders = [root / name for name in ("hellaswag", "humaneval", "mbpp")] if root == own else [root]
        return [path for folder in folders for path in files_in(folder)]

    with mock.patch.object(TaskIndex, "_iter_yaml_files", few):
        yield


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def with_samples(model, tasks, output, **options):
    scores = dstrain.lm_eval(model, tasks, output=output, log_samples=True, **options)
    return scores, responses(json.loads(output.read_text()))


def test_a_run_prints_its_scores_and_keeps_them(run, tasks, tmp_path):
    words = (
        "lm-eval",
        run,
        "--include-path",
        tasks,
        "--draws",
        2,
        "--limit",
        3,
        "--output",
        tmp_path / "all.json",
    )
    latest = json.loads(command(*words, "--tasks", "choice, translate", "--tasks", "text"))
    results = json.loads((tmp_path / "all.json").read_text())
    assert (
        list(latest) == ALL.split(",") and results["results"]["choice"]["acc,none"] == latest["choice"]["acc"]
    )
    assert (results["likelihoods_are_bounds"], results["config"]["step"]) == (True, 4)
    assert results["n-samples"]["text"]["effective"] == 3 and "samples" not in results
    earlier = json.loads(command(*words, "--tasks", "text", "--checkpoint", 2))
    assert earlier["text"]["bits_per_byte"] != latest["text"]["bits_per_byte"]
    kept = {
        one.step: one.scores for one in read_evaluations(run) if one.label == "lm-eval (limit=3, draws=2)"
    }
    assert kept == {4: latest, 2: earlier}
    command(*words, "--tasks", "text", "--limit", 2)
    at_4, at_2, shorter = (one.tasks for one in read_evaluations(run)[-3:])
    assert at_4["text"] == at_2["text"] != shorter["text"] and len(set(at_4.values())) == 3
    assert dstrain.lm_eval(run / "model", "text", include_path=tasks, draws=2, limit=3) == {
        "text": latest["text"]
    }


def test_two_ranks_give_the_scores_of_one(run, tasks, tmp_path):
    one_row = tiny.write_rows(tmp_path / "one.jsonl", tiny.make_rows(1))  # so rank 1 has no text to score
    files = {"data_files": {"test": str(one_row)}, "cache_dir": str(tmp_path / "cache")}
    sampling = {"until": ["o"], "max_gen_toks": 5, "temperature": 1.0}
    wanted = [
        "choice",
        task(tasks, "text", dataset_kwargs=files),
        task(tasks, "translate", generation_kwargs=sampling),
    ]
    options = {"include_path": tasks, "draws": 3, "num_fewshot": 1}
    (scores, asked), (on_two, asked_on_two) = (
        with_samples(run, wanted, tmp_path / "results.json", ranks=ranks, **options) for ranks in (1, 2)
    )
    assert asked_on_two == pytest.approx(asked, abs=1e-4)
    assert on_two == {name: pytest.approx(own, rel=1e-4) for name, own in scores.items()}


def test_a_library_retrieves_an_expert(lm, embedder, tasks, tmp_path):
    data = tiny.write_rows(tmp_path / "train.jsonl", rows_of(NUMBERS, ANIMALS))
    fill_here(library_config(library := tmp_path / "library", lm("flan"), data, embedder))
    by_expert = {
        name: dstrain.lm_eval(library, "text", include_path=tasks, expert=name) for name in (NUMBERS, ANIMALS)
    }
    assert by_expert[NUMBERS] != by_expert[ANIMALS]
    loaded = dstrain.load(library)
    assert dstrain.lm_eval(loaded.model(ANIMALS), "text", include_path=tasks) == by_expert[ANIMALS]
    assert dstrain.lm_eval(loaded, ALL, include_path=tasks)["text"] in [
        own["text"] for own in by_expert.values()
    ]
    assert [one.scores for one in read_evaluations(library)] == list(by_expert.values())


def test_a_killed_command_goes_on_from_its_answers(lm, tasks, tmp_path, monkeypatch):
    monkeypatch.setattr(replicas, "ROWS_AT_ONCE", 2)
    output, ask, asked = tmp_path / "results.json", HarnessReplicas._ask, []
    whole = with_samples(lm(), ALL, output, include_path=tasks)

    def counting(self, expert, rows, *rest):
        asked.append(len(rows))
        if len(asked) == 5:
            raise MemoryError
        return ask(self, expert, rows, *rest)

    monkeypatch.setattr(HarnessReplicas, "_ask", counting)
    with pytest.raises(MemoryError):
        with_samples(lm(), ALL, output, include_path=tasks)
    assert with_samples(lm(), ALL, output, include_path=tasks) == whole
    assert asked == [2, 2, 1, 2, 2, *[2, 1, 2, 2, 1]] and list(tmp_path.iterdir()) == [output]


def test_a_group_of_local_tasks_needs_no_other_index(lm, tasks, tmp_path):
    for name in ("one", "two"):
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(task(tasks, "choice", task=name, tag="both")))
    group = {"group": "all", "task": ["both"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "all.yaml").write_text(yaml.safe_dump(group))
    state = random.getstate()
    with mock.patch.object(task_loading, "TaskManager", wraps=TaskManager) as manager:
        scores = dstrain.lm_eval(lm(), "all", include_path=tmp_path)
    assert scores.keys() == {"all", "one", "two"} and scores["all"]["acc"] == scores["one"]["acc"]
    assert manager.call_count == 1 and random.getstate() == state


def test_patterns_files_and_tasks_that_run_code(lm, tasks):
    assert list(dstrain.lm_eval(lm(), ["cho?ce", "choice", tasks / "text.yaml"], include_path=tasks)) == [
        "choice",
        "text",
    ]
    unsafe = [task(tasks, "choice", unsafe_code=True)]
    assert "acc" in dstrain.lm_eval(lm(), unsafe, confirm_run_unsafe_code=True)["choice"]


def test_mistakes_show_before_any_weights_load(lm, tasks, tmp_path, monkeypatch):
    monkeypatch.setattr("dstrain.inference.model.open_weights", mock.Mock(side_effect=AssertionError))
    for wanted, options, message in (
        ("choise", {}, "There is no task 'choise'. Did you mean 'choice'"),
        ("helaswag", {}, "Did you mean 'hellaswag'"),
        ("zzzzzzzzzz", {}, "lists the harness's own"),
        (f"{tasks}/choise.yaml", {}, r"does not exist. Did you mean .*choice\.yaml"),
        ("humaneval", {}, "The task humaneval runs the code that the model writes"),
        ([{"group": "g", "task": [{"task": "mbpp"}]}], {}, "The task mbpp runs the code"),
        ([task(tasks, "choice", doc_to_text="{{promt}}")], {}, "cannot load choice: UndefinedError: 'promt'"),
        ([task(tasks, "choice", doc_to_text=len)], {}, "must be plain JSON"),
        (" , ", {}, "Name at least one task"),
        ("choice", {"include_path": tmp_path / "nowhere"}, "which is not a folder"),
        ("choice", {"limit": 2.5}, "2.5 is neither a number of rows"),
        ("choice", {"log_samples": True}, "Give --output FILE too"),
        ("choice", {"output": tmp_path}, "Cannot write the file"),
        ("choice", {"max_length": 999}, "has positions for 160"),
        ("choice", {"decoding": {"steps": 4}}, "no decoding option 'steps'"),
        ("choice", {"num_fewshots": 1}, "Did you mean 'num_fewshot'"),
    ):
        with pytest.raises(UserError, match=message):
            dstrain.lm_eval(lm(), wanted, **{"include_path": tasks} | options)


def test_a_task_that_cannot_build_its_prompts(lm, tasks):
    with pytest.raises(UserError, match="cannot build the tasks' prompts"):
        dstrain.lm_eval(lm(), "choice", include_path=tasks, num_fewshot=9)


def test_what_is_left_out_is_named(lm, tasks, tmp_path, messages):
    penalised = task(tasks, "translate", generation_kwargs={"max_gen_toks": 1, "repetition_penalty": 2})
    dstrain.lm_eval(lm(), [penalised], limit=1)
    assert "generation_kwargs that are ignored: repetition_penalty" in messages()
    (tmp_path / "mine.yaml").write_text("task: mine\ndoc_to_text: [")
    with pytest.raises(UserError, match="There is no task 'mine'"):
        dstrain.lm_eval(lm(), "mine", include_path=tmp_path)
    assert "mine.yaml is left out" in messages()


def test_without_the_extra(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install 'dstrain\[lm-eval\]'"):
        dstrain.lm_eval("model", "choice")


def test_submit_gives_it_ranks():
    script = command("submit", "--gpus-per-node", 4, "--dry-run", "--", "lm-eval", "model", "--tasks", "a,b")
    assert "--ntasks-per-node=4" in script and "lm-eval model --tasks a,b" in script
