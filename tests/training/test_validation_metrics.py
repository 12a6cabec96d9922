"""Validation gives the values of `evaluate`, on any number of ranks, and changes nothing in training."""

import json
from pathlib import Path

import pytest

import dstrain
from dstrain.evaluation.metrics import METRICS
from dstrain.preflight.submission import check_run
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import last_record
from dstrain.scheduler.site import Site
from dstrain.training import trainer
from tests import tiny
from tests.launching import only_rank, train_each, train_here
from tests.reference import logged

NOTHING_GATHERED = Path(__file__).parents[1] / "engine/nothing_gathered.json"
PLUG_INS = "method.name=tests.training.methods"
SFT = "method.name=sft", "method.decoding.max_new_tokens=3"
BLOCKS = "method={name: diffusion, block_size: 4, decoding: {max_new_tokens: 4, temperature: 1, seed: 3}}"
COMMON = ["accuracy", "accuracy_norm", "loss", "chrf"]
TWO_STEPS = "train.steps=2", "validation.every_steps=1"
DRAWS, SAMPLES = 2, 4
CASES = {  # the model, the number of validation rows, further metrics, and settings
    "length head": (
        None,
        7,
        ["elbo", *METRICS],
        ["method.decoding.steps=2"],
    ),
    "cmlm, fewer rows than ranks": (None, 2, [], ["method.name=cmlm", "method.decoding.steps=2"]),
    "blocks, sampled": ("llama", 4, ["elbo"], [BLOCKS, f"deepspeed={NOTHING_GATHERED}"]),
    "LoRA, resident": ("llama", 4, [], [*SFT, "model.adapter={kind: lora}", "deepspeed=zero3_resident"]),
    "seq2seq, beams": ("t5", 5, [], [*SFT, "method.decoding.beams=2"]),
}


def rows_with_choices(count):
    rows = tiny.make_rows(count + 2, seed=1, longest=4)
    answers = [row["response"] for row in rows]
    return [row | {"choices": answers[at : at + 2 + at % 2][::-1]} for at, row in enumerate(rows[:count])]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("metrics")


@pytest.fixture(scope="module")
def configure(make_config, lm, scratch):
    def make(name, output, *more):
        kind, count, metrics, settings = CASES[name]
        valid = tiny.write_rows(scratch / f"{count}.jsonl", rows_with_choices(count))
        asked = {"metrics": [*COMMON, *metrics], "generations": 99, "samples": SAMPLES, "draws": DRAWS}
        common = [f"data.valid={valid}", f"validation={json.dumps(asked)}"]
        common += ["train.steps=1", "train.batch_size=3", "train.micro_batch_tokens=120", "model.dropout=0.1"]
        return make_config(
            scratch / output, *common, *[f"model.name={lm(kind)}"] if kind else [], *settings, *more
        )

    return make


@pytest.fixture(scope="module")
def three_ranks(configure):
    configs = {name: configure(name, name) for name in CASES}
    configs["length head"] = configure("length head", "length head", *TWO_STEPS)
    configs["unvalidated"] = configure("length head", "unvalidated", *TWO_STEPS, "data.valid=null")
    broken = f"{PLUG_INS}:BrokenForOneRow", "checkpoint.best_metric=valid_accuracy", "validation={samples: 0}"
    configs["broken"] = configure("length head", "broken", *broken, "deepspeed=zero3_resident")
    train_each(configs.values(), ranks=3)
    return configs


def assert_as_evaluate(config, metrics, **options):
    [source], line = config.data.valid, last_record(RunFolder(Path(config.output)).metrics)
    expected = dstrain.evaluate(config.output, source.path, metrics, draws=DRAWS, **options)
    expected.pop("truncated", None)
    found = {name: line["valid_nll" if name == "loss" else f"valid_{name}"] for name in expected}
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_three_ranks_give_the_values_of_evaluate(three_ranks, name):
    config = three_ranks[name]
    assert_as_evaluate(config, config.validation.metrics)
    samples = last_record(RunFolder(Path(config.output)).samples)["samples"]
    prompts = [row["prompt"] for row in rows_with_choices(CASES[name][1])][:SAMPLES]
    assert [sample["prediction"] for sample in samples] == dstrain.load(config.output).generate(prompts)


def test_training_is_as_without_validation(three_ranks):
    for key in ("loss", "grad_norm"):
        assert logged(three_ranks["length head"].output, key) == logged(
            three_ranks["unvalidated"].output, key
        )


def test_a_row_that_is_not_finite_on_one_rank_gives_no_score_and_stops_nothing(three_ranks):
    run = three_ranks["broken"].output
    assert dstrain.status(run).state == "finished"
    assert last_record(RunFolder(Path(run)).metrics)["valid_accuracy"] is None


def test_each_setting_chooses_its_rows(configure):
    unset = "validation.generations=null"
    few = configure("length head", "few", unset, "validation.samples=2", "validation.max_examples=5")
    some = configure("length head", "some", "validation.generations=3", "validation.metrics=chrf")
    best = configure("length head", "best", "validation={metrics: chrf}", "checkpoint.best_metric=valid_bleu")
    for config in (few, some, best):
        train_here(config)
    assert_as_evaluate(few, ["chrf"], limit=2)
    assert_as_evaluate(few, ["loss", "elbo", "accuracy"], limit=5)
    assert_as_evaluate(some, ["chrf"], limit=3)
    assert_as_evaluate(best, ["bleu", "chrf"])
    assert logged(some.output, "valid_loss") == logged(best.output, "valid_loss")


def test_a_conversation_is_asked_for_its_last_turn(configure, tmp_path):
    earlier = [{"role": "user", "content": "rot"}, {"role": "assistant", "content": "red"}]
    rows = [
        {
            "messages": [
                *earlier,
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": response},
            ],
            "choices": choices,
        }
        for prompt, response, choices in map(dict.values, rows_with_choices(3))
    ]
    valid = tiny.write_rows(tmp_path / "chats.jsonl", rows)
    train_here(config := configure("seq2seq, beams", "chats", f"data.valid={valid}"))
    assert_as_evaluate(config, COMMON)


def test_a_plug_ins_draws_are_undone_and_each_pass_counts_as_progress(configure, monkeypatch):
    beats = []
    monkeypatch.setattr(only_rank().watchdog, "progress", lambda: beats.append(1))
    counts, draws = [], []
    for metrics in ("[]", "[loss]"):
        settings = f"{PLUG_INS}:Scripted", "method.rewards=[0, 0]", f"validation.metrics={metrics}"
        config = configure(
            "length head", f"draws {metrics}", *settings, *TWO_STEPS, "train.micro_batch_tokens=1"
        )
        train_here(config)
        counts.append(len(beats))
        draws.append(logged(config.output, "draw")[1])
        beats.clear()
    assert draws[0] == draws[1]
    assert counts[1] - counts[0] == 2 * 7  # two validations, with a pass for each row


@pytest.mark.parametrize(
    ("name", "row", "settings", "message"),
    [
        (
            "length head",
            {"choices": None},
            [],
            r"compute accuracy, accuracy_norm\. .*line 2 has no `choices`",
        ),
        ("length head", {"response": "zebra"}, [], "line 2: the response 'zebra' is none of the choices"),
        ("length head", {}, ["method.length_weight=0"], "needs method.decoding.length or gold_length"),
        ("length head", {}, ["method.decoding.length=63"], "The length is 63"),
        ("LoRA, resident", {}, ["validation.metrics=[elbo]"], "for diffusion models, and the method is sft"),
        ("LoRA, resident", {}, ["checkpoint.best_metric=valid_elbo"], "for diffusion models"),
        (
            "LoRA, resident",
            {"response": "a", "choices": ["a", "~" * 200]},
            [],
            "line 2: the response is longer",
        ),
    ],
)
def test_rows_that_cannot_be_scored_are_refused_early(
    configure, tmp_path, monkeypatch, name, row, settings, message
):
    first, second = rows_with_choices(2)
    valid = tiny.write_rows(tmp_path / "valid.jsonl", [first, second | row])
    config = configure(name, "refused", f"data.valid={valid}", *settings)
    monkeypatch.setattr(trainer, "load_train_module", lambda *_: pytest.fail("weights were about to load"))
    with pytest.raises(dstrain.UserError, match=message):
        train_here(config)
    assert not Path(config.output).exists()


def test_submit_refuses_them_too(configure, pairs):
    config = configure("length head", "refused", f"data.valid={pairs / 'valid.jsonl'}")
    with pytest.raises(dstrain.UserError, match="has no `choices`"):
        check_run(config, Site(gpus_per_node=0), accept_changes=False, fetch=False)


def test_plain_text_has_likelihoods_and_no_text_metrics(configure, tmp_path):
    valid = tiny.write_rows(tmp_path / "text.jsonl", [{"text": row["prompt"]} for row in tiny.make_rows(3)])
    config = configure("LoRA, resident", "text", f"data.valid={valid}", "validation.metrics=[loss, bleu]")
    with pytest.raises(dstrain.UserError, match=r"cannot compute bleu\. .* no row has a prompt"):
        train_here(config)
    train_here(config, "validation.generations=null")
    assert_as_evaluate(config, ["loss"])
