"""FP8 and MXFP4 weights load as transformers dequantises them. Other quantisations are refused."""

import json
import math

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import dstrain
from dstrain.models.hf.architecture import load_architecture
from dstrain.models.hf.quantised import Dequantised
from dstrain.storage.tensors import read_whole
from tests import hub_models
from tests.hub_models import assert_same_weights, loaded, stock, stored, tuned, update_json

FP8 = torch.float8_e4m3fn


class InMemory:
    def __init__(self, **tensors):
        self.tensors, self.shapes = tensors, {name: tuple(one.shape) for name, one in tensors.items()}

    def read(self, name, start, stop):
        return self.tensors[name].flatten()[start:stop]


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def quantise_to_fp8(folder, settings, grid_of, suffix="_scale_inv"):
    """Give each projection random FP8 values and scales, and return what transformers makes of those."""
    tensors, plain = stored(folder), stored(folder)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        values, scales = torch.randn(plain[name].shape).to(FP8), torch.rand(grid_of(*plain[name].shape)) / 4
        tensors |= {name: values, name + suffix: scales}
        plain[name] = Fp8Dequantize(None)._dequantize_one(values, scales)
    hub_models.store(folder, tensors)
    update_json(folder / "config.json", quantization_config=settings)
    return plain


def test_experts_in_fp8_blocks_load_as_in_transformers(tmp_path):
    hub_models.save(tmp_path, "qwen3_moe")
    settings = {"quant_method": "fp8", "weight_block_size": [4, 8]}
    quantise_to_fp8(tmp_path, settings, lambda rows, columns: (rows // 4, columns // 8))
    expected = stock(tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    assert_same_weights(loaded(tmp_path), expected)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "grid_of", "suffix"),
    [
        ({"quant_method": "fp8", "weight_block_size": None}, lambda *_: (), "_scale_inv"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, lambda *_: (1,), "_scale"),
        ({"quant_method": "fbgemm_fp8"}, lambda rows, _: (rows, 1), "_scale"),
        (compressed(type="float", num_bits=8, strategy="channel"), lambda rows, _: (rows, 1), "_scale"),
    ],
)
def test_a_scale_for_each_tensor_or_channel_is_applied(tmp_path, messages, settings, grid_of, suffix):
    plain = quantise_to_fp8(hub_models.save(tmp_path, "qwen3"), settings, grid_of, suffix)
    hub_models.store(tmp_path, stored(tmp_path) | {"model.layers.0.mlp.up_proj.input_scale": torch.ones(())})
    torch.testing.assert_close(loaded(tmp_path).state_dict(), plain, rtol=0, atol=0)
    assert "does not use" not in messages()


@given(st.data())
def test_any_slice_has_its_own_blocks_scale_though_the_last_block_is_short(data):
    torch.manual_seed(0)
    block = data.draw(st.tuples(st.integers(1, 5), st.integers(1, 5)))
    shape = (*data.draw(st.sampled_from([(), (3,)])), *data.draw(st.tuples(*[st.integers(1, 9)] * 2)))
    values = torch.randn(shape).to(FP8)
    scales = torch.rand(*shape[:-2], math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1]))
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    expected = (values.float() * spread[..., : shape[-2], : shape[-1]]).flatten()
    files = Dequantised(InMemory(w=values, w_scale_inv=scales), {"weight_block_size": block}, "model")
    start = data.draw(st.integers(0, len(expected)))
    stop = data.draw(st.integers(start, len(expected)))
    assert files.shapes == {"w": shape}
    assert torch.equal(files.read("w", start, stop), expected[start:stop])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_four_bit_experts_in_an_fp8_model_are_unpacked(dtype):
    values, scales = random_bytes(3, 32).view(torch.int8), random_bytes(3, 2, low=120, high=130).view(dtype)
    files = Dequantised(InMemory(**{"w.weight": values, "w.scale": scales}), {"quant_method": "fp8"}, "model")
    expected = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    assert torch.equal(read_whole(files, "w.weight"), expected)


def test_mxfp4_trains_and_is_exported_as_plain_weights(tmp_path, make_config):
    tensors = stored(base := hub_models.save(tmp_path / "base", "gpt_oss"))
    names = set(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = random_bytes(experts, outputs, inputs // 32, 16)
        tensors[f"{name}_scales"] = random_bytes(experts, outputs, inputs // 32, low=119, high=123)
    hub_models.store(base, tensors)
    update_json(base / "config.json", quantization_config={"quant_method": "mxfp4"})
    export = tuned(make_config, tmp_path / "run", base, "train.lr=0")
    assert "quantization_config" not in json.loads((export / "config.json").read_text())
    assert stored(export).keys() == names
    expected = stock(base, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert_same_weights(stock(export), expected)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"load_in_8bit": True}, "an unnamed method"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt NVFP4"),
        (compressed(type="int", num_bits=8), "compressed-tensors"),
        (compressed(type="float", num_bits=8) | {"transform_config": {"config_groups": {}}}, "compressed"),
    ],
)
def test_another_quantisation_is_refused_before_any_weight_is_fetched(tmp_path, settings, named):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": settings})
    )
    with pytest.raises(dstrain.UserError, match=f"is quantised with {named}.*Use the model that it was made"):
        load_architecture(str(tmp_path))


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"w": torch.ones(4, 4).to(FP8)}, {"quant_method": "fp8"}, "w is in FP8, but has no scales"),
        ({"w": torch.ones(4, 4).to(FP8), "w_scale": torch.ones(3, 1)}, {}, "do not fit w"),
        ({"w": random_bytes(4, 4), "w_scale": torch.ones(4, 1)}, {}, "is quantised to integers"),
        ({"w_blocks": random_bytes(1, 2, 1, 16), "w_scales": random_bytes(1, 3, 1)}, {}, "for each block"),
    ],
)
def test_weights_that_cannot_be_dequantised_are_refused(tensors, settings, message):
    with pytest.raises(dstrain.UserError, match=message):
        Dequantised(InMemory(**tensors), settings, "model")
