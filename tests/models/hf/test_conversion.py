"""Weights that the Hub stores under other names or in other pieces load, and are exported as they came."""

from typing import ClassVar

import pytest
import torch
import transformers

import dstrain
from dstrain.models.hf.architecture import LAYOUT_FILE
from dstrain.models.hf.conversion import to_model_layout
from dstrain.models.meta_device import on_meta_device
from tests import hub_models
from tests.hub_models import assert_same_weights, loaded, stock, stored, tuned
from tests.reference import saved_tensors
from tests.tiny_types import save_tiny


@pytest.mark.parametrize("kind", ["mixtral", "deepseek_v3", "gpt_neox"])
def test_a_model_loads_as_in_transformers(tmp_path, kind):
    hub_models.save(tmp_path, kind)
    assert stored(tmp_path).keys() != stock(tmp_path).state_dict().keys()
    assert_same_weights(loaded(tmp_path), stock(tmp_path))


@pytest.mark.parametrize("as_on_hub", [True, False])
def test_an_export_has_the_layout_of_its_base(tmp_path, make_config, as_on_hub):
    base, run = hub_models.save(tmp_path / "base", "mixtral"), tmp_path / "run"
    hub_names = stored(base).keys()
    stock(base).save_pretrained(base, save_original_format=as_on_hub)
    export = tuned(make_config, run, base)
    assert stored(export).keys() == stored(base).keys()
    trained = {name.removeprefix("model."): tensor for name, tensor in saved_tensors(run).items()}
    torch.testing.assert_close(stock(export).state_dict(), trained, rtol=0, atol=0)

    (run / "architecture" / LAYOUT_FILE).unlink()  # as in a run of version 0.1
    sharded = dstrain.export(run, tmp_path / "sharded", shard_bytes=20_000)
    assert stored(sharded).keys() == hub_names
    assert_same_weights(stock(sharded), stock(export))


def test_a_run_loads_from_its_checkpoint_as_from_its_export(tmp_path, make_config):
    tuned(make_config, tmp_path / "run", hub_models.save(tmp_path / "base", "qwen3_moe"))
    export = (tmp_path / "run" / "model").rename(tmp_path / "export")
    assert_same_weights(dstrain.load(tmp_path / "run").network.model, stock(export))


def test_a_rank_reads_only_its_share_of_experts_that_no_host_could_hold():
    sizes = {"num_hidden_layers": 1, "num_experts": 512, "hidden_size": 2**14, "moe_intermediate_size": 2**16}
    config = transformers.AutoConfig.for_model("qwen3_moe", **sizes)
    with on_meta_device():
        model = transformers.AutoModelForCausalLM.from_config(config)

    class Files:
        shapes: ClassVar = {
            f"model.layers.0.mlp.experts.{expert}.down_proj.weight": (4, 6) for expert in range(512)
        }
        names_read: ClassVar = []

        def read(self, name, start, stop):
            self.names_read.append(name)
            return torch.zeros(stop - start)

    weights = to_model_layout(model, Files(), "model").weights
    weights.read("model.layers.0.mlp.experts.down_proj", 24 * 100 + 5, 24 * 102)
    assert [name.split(".")[5] for name in Files.names_read] == ["100", "101"]


def test_sinusoids_that_no_file_holds_are_computed(tmp_path, make_config):
    base, auto_class = save_tiny(tmp_path / "base", "marian", "seq2seq"), transformers.AutoModelForSeq2SeqLM
    assert_same_weights(loaded(base), stock(base, auto_class))
    assert stored(tuned(make_config, tmp_path / "run", base)).keys() == stored(base).keys()


def test_a_missing_expert_is_refused(tmp_path):
    tensors = stored(hub_models.save(tmp_path, "mixtral"))
    for gone, message in (("experts.3.w1", "cannot be joined"), ("experts.3.", r"has the shape \[10, ")):
        hub_models.store(tmp_path, {name: tensor for name, tensor in tensors.items() if gone not in name})
        with pytest.raises(dstrain.UserError, match=f"do not fit its config.json.*{message}"):
            loaded(tmp_path)


def test_a_router_bias_is_not_rounded_in_an_export_or_a_merge(tmp_path, make_config):
    base, name = (
        hub_models.save(tmp_path / "base", "deepseek_v3"),
        "model.layers.1.mlp.gate.e_score_correction_bias",
    )
    bias = torch.tensor([7.0114, 7.0204, 7.0105, 7.0408])
    hub_models.store(base, stored(base) | {name: bias})
    export = tuned(make_config, tmp_path / "run", base, "train.precision=bf16")
    dstrain.merge([export, export], tmp_path / "merged", dtype="fp16")
    for folder, dtype in ((export, torch.bfloat16), (tmp_path / "merged", torch.float16)):
        tensors = stored(folder)
        assert tensors.keys() == stored(base).keys()
        torch.testing.assert_close(tensors[name], bias, rtol=0, atol=0)
        expected = stock(base, dtype=dtype).state_dict()
        assert all(
            tensor.dtype == getattr(expected.get(key), "dtype", dtype) for key, tensor in tensors.items()
        )


def test_a_weight_that_transformers_keeps_in_fp32_stays_so(tmp_path, make_config, lm):
    tuned(make_config, tmp_path / "run", lm("t5"))
    export = dstrain.export(tmp_path / "run", tmp_path / "half", dtype="fp16")
    expected = stock(tmp_path / "run" / "model", transformers.AutoModelForSeq2SeqLM, dtype=torch.float16)
    tensors = stored(export)
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float16, torch.float32}
    torch.testing.assert_close(
        tensors, {name: expected.state_dict()[name] for name in tensors}, rtol=0, atol=0
    )
