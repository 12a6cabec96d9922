from pathlib import Path

import pytest
import torch
import transformers

import dstrain
from dstrain.models.hf.export_info import read_export_info
from tests import tiny
from tests.launching import train_each, train_here
from tests.reference import assert_close_overall, logged, saved_tensors

TRIMMED = ("model.trim_vocab=true", "train.eps=1e-4")


@pytest.fixture(scope="module", params=["xlm-roberta", "bert", "modernbert", "deberta-v2", "electra"])
def trained(request, make_config, masked_model, tmp_path_factory):
    base = masked_model(request.param)
    return base, train_here(make_config(tmp_path_factory.mktemp("trimmed"), f"model.name={base}", *TRIMMED))


def test_only_the_used_rows_are_trained_and_the_export_has_all(trained):
    base, outcome = trained
    tokenizer = transformers.AutoTokenizer.from_pretrained(outcome.model)
    used = {*tokenizer(" ".join([*tiny.WORDS, *tiny.WORDS.values()])).input_ids, *tokenizer.all_special_ids}
    assert set(read_export_info(Path(outcome.model)).kept_ids) == used
    assert not any(len(tokenizer) in tensor.shape for tensor in saved_tensors(outcome.output).values())

    before, after = (
        transformers.AutoModelForMaskedLM.from_pretrained(path) for path in (base, outcome.model)
    )
    for table in ("weight", "bias"):
        old, new = (getattr(model.get_output_embeddings(), table) for model in (before, after))
        assert set((old != new).view(len(old), -1).any(1).nonzero().flatten().tolist()) == used
    assert after.get_input_embeddings().weight is after.get_output_embeddings().weight


def test_decoding_allows_the_kept_tokens_and_the_prompts_own(trained):
    model = dstrain.load(trained[1].model)
    tokenizer = model.method.architecture.tokenizer
    [[dog], [zebra], [tiger]] = tokenizer.encode(["dog", "Zebra", "Tiger"])
    model.network.model.get_output_embeddings().bias[[dog, zebra, tiger]] = torch.tensor([30.0, 60.0, 99.0])
    answers = model.generate(["eins Zebra", "Tiger", "eins"], length=2)
    assert answers == ["Zebra Zebra", "Tiger Tiger", "dog dog"]


def test_trimming_equals_forbidding_the_other_tokens(make_config, masked_model, tmp_path):
    [trimmed] = train_each([make_config(tmp_path / "trimmed", *TRIMMED)], ranks=2)
    kept = read_export_info(tmp_path / "trimmed/model").kept_ids
    stock = transformers.AutoModelForMaskedLM.from_pretrained(masked_model()).requires_grad_(False)
    stock.lm_head.bias[sorted(set(range(stock.config.vocab_size)) - set(kept))] = -1e4
    stock.save_pretrained(tmp_path / "forbidding")
    tiny.make_tokenizer().save_pretrained(tmp_path / "forbidding")
    whole = train_here(
        make_config(tmp_path / "whole", f"model.name={tmp_path / 'forbidding'}", "train.eps=1e-4")
    )

    assert logged(trimmed.output, "loss") == pytest.approx(logged(whole.output, "loss"), rel=1e-4)
    rows = {
        n: t[kept] if len(t) == stock.config.vocab_size else t for n, t in saved_tensors(whole.output).items()
    }
    assert_close_overall(saved_tensors(trimmed.output), rows)
