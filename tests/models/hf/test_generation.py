"""An export keeps its base's generation settings, and also stops where training taught it to."""

import shutil
from pathlib import Path

import pytest
import transformers

import dstrain
from tests import hub_models, tiny_lms
from tests.hub_models import stock, tuned, update_json

CHATML = "method.chat_template=chatml"
IM_END = tiny_lms.make_byte_tokenizer().convert_tokens_to_ids("<|im_end|>")
SETTINGS = {"eos_token_id": [2, 0, 7], "do_sample": True, "temperature": 0.6, "top_p": 0.9}
TRAINED = SETTINGS | {"eos_token_id": [2, 0, 7, IM_END]}


@pytest.fixture
def base(tmp_path, lm):
    folder = Path(shutil.copytree(lm(), tmp_path / "base"))
    update_json(folder / "generation_config.json", **SETTINGS)
    return folder


def settings_of(model):
    return {key: getattr(model.generation_config, key) for key in SETTINGS}


def test_a_full_export_and_a_merge_of_experts_keep_them(tmp_path, make_config, base):
    plain, chat = (
        tuned(make_config, tmp_path / "plain", base),
        tuned(make_config, tmp_path / "chat", base, CHATML),
    )
    assert (settings_of(stock(plain)), settings_of(stock(chat))) == (SETTINGS, TRAINED)
    dstrain.merge([plain, chat], tmp_path / "merged")
    assert settings_of(stock(tmp_path / "merged")) == TRAINED


@pytest.mark.parametrize("is_older", [False, True], ids=["new", "of version 0.1"])
def test_an_adapter_and_its_merges_keep_them(tmp_path, make_config, base, is_older):
    run = tmp_path / "run"
    adapter = tuned(make_config, run, base, CHATML, "model.adapter={rank: 2}")
    assert settings_of(hub_models.by_its_card(adapter)) == TRAINED
    if is_older:
        for folder in (adapter, run / "architecture"):
            (folder / "generation_config.json").unlink()
    assert settings_of(stock(dstrain.export(run, tmp_path / "folded", merge=True))) == TRAINED
    dstrain.merge([adapter, adapter], tmp_path / "merged")
    assert settings_of(hub_models.by_its_card(tmp_path / "merged")) == TRAINED


def test_an_older_run_whose_base_is_gone_still_stops(tmp_path, make_config, base, messages):
    tuned(make_config, tmp_path / "run", base, CHATML)
    (tmp_path / "run" / "architecture" / "generation_config.json").unlink()
    shutil.rmtree(base)
    export = dstrain.export(tmp_path / "run", tmp_path / "export")
    stops = stock(export).generation_config.eos_token_id
    assert IM_END in stops and stops == stock(export).config.eos_token_id
    assert "lacks the generation settings" in messages()


def test_settings_in_an_older_models_config_are_kept(tmp_path, make_config, lm):
    base = Path(shutil.copytree(lm("bart"), tmp_path / "base"))
    (base / "generation_config.json").unlink()
    # transformers loads a temperature without sampling, and refuses to save it.
    update_json(base / "config.json", num_beams=4, no_repeat_ngram_size=3, temperature=0.5)
    before, after = (
        stock(folder, transformers.AutoModelForSeq2SeqLM).generation_config.to_diff_dict()
        for folder in (base, tuned(make_config, tmp_path / "run", base))
    )
    assert before.pop("_from_model_config") and before["num_beams"] == 4
    assert after == before
