import shutil
from dataclasses import asdict

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dstrain.api.preview import preview
from dstrain.cli.preview_page import print_preview
from dstrain.data.tokens import Role
from dstrain.errors import UserError
from dstrain.preflight.preview import _pieces
from dstrain.training.spec import build_run_spec
from tests import tiny
from tests.launching import train_here
from tests.release import record
from tests.release.test_release import RELEASE


@pytest.fixture
def config_for(make_config, tmp_path):
    def make(rows, *overrides):
        data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        return make_config(tmp_path / "run", f"data.train={data}", *overrides)

    return make


def test_the_figures_are_those_of_the_run_and_need_no_weights(config_for, masked_model, tmp_path):
    bare = shutil.copytree(masked_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [{"prompt": "eins " * (words - 1) + "Hund", "response": "dog"} for words in (4, 4, 4, 12, 40)]
    rows.append({"prompt": "eins", "response": ""})
    found = preview(
        config_for(rows, f"model.name={bare}", "data.max_length=16", "train.batch_size=5"), ranks=2
    )
    (source,) = found.sources
    assert source.layouts == ["prompt -> response"]
    assert source.samples == {
        "truncated: the prompt lost its middle, at max_length": ["rows.jsonl, line 5"],
        "dropped: the response is empty": ["rows.jsonl, line 6"],
    }
    lengths, steps = found.lengths, found.steps
    assert (lengths.tokens, lengths.median, lengths.longest) == (56, 8, 16)
    assert lengths.prompt_to_response == pytest.approx(36 / 5)
    assert [bar for bar in lengths.histogram if bar[2]] == [(8, 8, 3), (16, 16, 2)]
    assert (steps.per_epoch, steps.total, steps.examples, steps.micro_batches) == (1, 4, 5, 1)
    # One rank has 16 + 8 + 8 tokens and the other 16 + 8, each in two rows of 16.
    assert (steps.packing, steps.unpacked, steps.balance) == (56 / 64, 56 / 80, 56 / 64)
    assert not (tmp_path / "run").exists()


def test_only_the_answer_is_scored_or_masked(config_for):
    samples = preview(config_for([{"prompt": "rot Hund", "response": "red dog"}] * 20), examples=20).samples
    assert samples[0].pieces == ["<s>", " rot", " Hund", "</s>", " red", " dog", "</s>"]
    assert samples[0].weights == [0, 0, 0, 0, 1, 1, 1]
    draws = np.array([sample.masked for sample in samples])
    assert draws.any(axis=0).tolist() == [False] * 4 + [True] * 3
    assert not draws[:, 4:].all()


def test_each_source_of_a_mixture_is_shown(make_config, pairs, tmp_path):
    mixture = f"data.train=[{pairs}/train.jsonl, {{path: {pairs}/valid.jsonl, weight: 3}}]"
    found = preview(make_config(tmp_path, mixture), examples=2)
    assert [sample.origin for sample in found.samples] == ["train.jsonl, line 1", "valid.jsonl, line 1"]
    assert [(source.share, source.passes) for source in found.sources] == [(0.25, 7 / 23), (0.75, 21 / 5)]


def test_text_reaches_the_tokens_as_text(config_for):
    """The prompt and the response would make the token "Hund" together, and both spell special tokens."""
    row = {"prompt": "<s> <mask> Hu", "response": "nd </s> <pad>"}
    spec = build_run_spec(config_for([row]))
    tokens, tokenizer = spec.train[0], spec.method.architecture.tokenizer
    assert [token for token in tokens.ids if token in tokenizer.special_ids] == [0, 2, 2]
    assert tokenizer.decode(tokens.ids[tokens.roles == Role.PROMPT]) == row["prompt"]
    assert tokenizer.decode(tokens.ids[tokens.roles == Role.RESPONSE]) == row["response"]


def test_a_character_of_several_tokens_is_shown_whole():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert list(_pieces(tokenizer, tokenizer.encode("a 中🙂"))) == ["a", " ", "", "", "中", "", "", "", "🙂"]


LONG_ROW = {"instruction": "rot blau", "context": "Hund " * 30, "response": "red"}


def test_a_truncated_example_is_shown_even_if_the_first_ones_are_whole(config_for, capsys):
    config = config_for([*tiny.make_rows(3, longest=2), LONG_ROW], "data.max_length=16")
    found = preview(config)
    [sample] = found.truncated
    assert not any(own.cuts for own in found.samples) and sample.origin == "rows.jsonl, line 4"
    assert asdict(sample)["cuts"] == [{"place": 13, "part": "context", "size": 26}]
    print_preview(found, full=False)
    assert " Hund<<cut: 26 tokens of the context>></s>[[1: red</s>]]" in capsys.readouterr().out
    found = preview(config, examples=4)
    assert found.samples[3].cuts == sample.cuts and not found.truncated


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["deepspeed=missing.json"], "missing.json"),
        (["deepspeed={folder}/ds.json"], "DeepSpeed refuses its config.*prefetch"),
        (["model.adapter={kind: lora, targets: [nowhere]}"], "nowhere"),
        (["train.router_loss_weight=0.1"], "no load-balancing loss"),
        (["output={folder}/rows.jsonl/run"], "Cannot write to the output folder"),
        (["output={folder}"], "is not a dstrain run, but has a config.yaml"),
    ],
)
def test_what_train_refuses_is_refused_alike(config_for, tmp_path, overrides, message):
    (tmp_path / "config.yaml").touch()
    (tmp_path / "ds.json").write_text(
        '{"zero_optimization": {"stage": 3, "stage3_prefetch_bucket_size": -5}}'
    )
    config = config_for(tiny.make_rows(3), *(own.replace("{folder}", str(tmp_path)) for own in overrides))
    with pytest.raises(UserError, match=message) as by_preview:
        preview(config)
    with pytest.raises(UserError) as by_train:
        train_here(config)
    assert str(by_preview.value) == str(by_train.value)


def test_a_missing_lora_target_is_found_without_the_weights(config_for, masked_model, tmp_path):
    bare = shutil.copytree(masked_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(UserError, match="nowhere"):
        preview(config_for(tiny.make_rows(3), f"model.name={bare}", "model.adapter={targets: [nowhere]}"))


def test_a_mistake_about_experts_is_refused(config_for, lm):
    rows = [row | {"task": "words"} for row in tiny.make_rows(3)]
    config = config_for(rows, f"model.name={lm('t5')}", "method.name=sft", "experts.only=word")
    with pytest.raises(UserError, match=r"no rows for 'word'\. Did you mean 'words'"):
        preview(config)
    assert preview(config, ["experts.only=words"]).sources[0].tasks == 1


def test_a_changed_run_is_refused_unless_the_changes_are_accepted():
    config = record.config_of("sft", RELEASE, RELEASE / "runs/sft")
    assert preview(config).steps.total == record.STEPS
    with pytest.raises(UserError, match=r"train\.lr: 0\.01 -> 0\.5"):
        preview(config, ["train.lr=0.5"])
    assert preview(config, ["train.lr=0.5"], accept_changes=True).steps.total == record.STEPS


def test_a_local_embedder_that_does_not_load_is_refused(config_for, lm):
    rows = [row | {"task": "words"} for row in tiny.make_rows(3)]
    with pytest.raises(UserError, match="Cannot load the embedder"):
        preview(config_for(rows, f"model.name={lm('t5')}", "method.name=sft", "experts.embedder=./nowhere"))
