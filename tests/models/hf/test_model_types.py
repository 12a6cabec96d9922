"""What a row says beyond its logits, which `test_packed.py` and `test_loss.py` check for every row."""

import pytest
import transformers

import dstrain
from tests import tiny
from tests.launching import train_here
from tests.reference import logged, saved_tensors


@pytest.mark.parametrize(
    ("setting", "trained"),
    [
        ("method.name=diffusion", {"heads.length.feed_forward.1.weight": (24, 16)}),
        ("method.name=cmlm", {"model.vocab_transform.weight": (16, 16)}),
        ("model.adapter={kind: lora, rank: 2}", {"{}.attention.v_lin.lora_A.default.weight": (2, 16)}),
        ("model.adapter={kind: bottleneck, reduction: 4}", {"{}.ffn.lin2.bottleneck.up.weight": (16, 4)}),
    ],
)
def test_distilbert_trains_and_its_export_answers(make_config, tmp_path, setting, trained):
    tokenizer = tiny.make_tokenizer()
    sizes = {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2, "max_position_embeddings": 64}
    config = transformers.DistilBertConfig(vocab_size=len(tokenizer), pad_token_id=1, **sizes)
    model = tiny.save_model(tmp_path / "base", transformers.AutoModelForMaskedLM, config, tokenizer)
    outcome = train_here(make_config(tmp_path / "run", f"model.name={model}", "train.steps=12", setting))

    saved, losses = saved_tensors(outcome.output), logged(outcome.output, "length_loss")
    for name, shape in trained.items():
        assert saved[name.format("model.distilbert.transformer.layer.1")].shape == shape
    assert losses[-1] < losses[0]
    assert dstrain.load(outcome.model).generate("eins zwei", length=3)
