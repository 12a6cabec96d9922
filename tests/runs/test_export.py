import json
import shutil
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import dstrain
from dstrain.storage.tensors import TensorSpec, write_safetensors
from tests import tiny
from tests.launching import train_here
from tests.reference import saved_tensors


def stock(folder):
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def assert_holds(model, weights, dtype=torch.float32):
    names = [name for name in weights if name.startswith("model.")]
    assert len(names) == len(list(model.parameters()))
    for name in names:
        assert torch.equal(model.get_parameter(name.removeprefix("model.")), weights[name].to(dtype)), name


@pytest.fixture(scope="module")
def run(make_config, tmp_path_factory):
    config = make_config(
        tmp_path_factory.mktemp("exporting"), "checkpoint.every_steps=2", "method.decoding.steps=3"
    )
    return train_here(config)


@pytest.mark.parametrize("model_type", tiny.MASKED_TYPES)
def test_plain_transformers_loads_the_trained_weights_tied(make_config, masked_model, tmp_path, model_type):
    outcome = train_here(make_config(tmp_path, f"model.name={masked_model(model_type)}", "train.steps=1"))
    model, base = stock(outcome.model), stock(masked_model(model_type))
    frozen = {f"model.{name}": weight for name, weight in base.named_parameters() if "contact_head" in name}
    assert_holds(model, saved_tensors(tmp_path) | frozen)
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    config = model.config.to_diff_dict()
    assert config.pop("diffusion") == json.loads(Path(outcome.model, "dstrain.json").read_text())["diffusion"]
    assert config == base.config.to_diff_dict()  # its own dropout, not the run's


def test_the_length_head_and_the_decoding_settings_come_along(run):
    model, weights = dstrain.load(run.model), saved_tensors(run.output)
    torch.testing.assert_close(model.network.weights(), weights, rtol=0, atol=0)
    assert model.method.settings.decoding.steps == 3


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_any_checkpoint_exports_into_shards_of_a_chosen_dtype(run, tmp_path, name, dtype):
    dstrain.export(run.output, tmp_path / "new/out", step=2, dtype=name, shard_bytes=5000)
    assert len(list(tmp_path.glob("new/out/model-*.safetensors"))) > 2
    assert_holds(stock(tmp_path / "new/out"), saved_tensors(run.output, step=2), dtype)


def test_an_export_overwrites_nothing(run):
    with pytest.raises(dstrain.UserError, match="already exists"):
        dstrain.export(run.output, run.model)
    with pytest.raises(dstrain.UserError, match=r"no checkpoint of step 3. It has: 2, 4"):
        dstrain.export(run.output, f"{run.model}-3", step=3)


def test_an_unfinished_run_generates_from_its_checkpoint_without_its_base(
    make_config, masked_model, run, tmp_path
):
    base = shutil.copytree(masked_model(), tmp_path / "base")
    train_here(make_config(tmp_path / "run", f"model.name={base}", "train.stop_after=2"))
    shutil.rmtree(base)
    model = dstrain.load(tmp_path / "run")
    torch.testing.assert_close(model.network.weights(), saved_tensors(run.output, step=2), rtol=0, atol=0)
    assert len(model.generate(["eins", "zwei"])) == 2


def test_a_run_that_needs_its_base_checks_it(make_config, masked_model, tmp_path):
    base = shutil.copytree(masked_model(), tmp_path / "base")
    outcome = train_here(make_config(tmp_path / "run", f"model.name={base}", "model.trim_vocab=true"))
    tiny.save_masked_model(base, seed=1)
    with pytest.raises(dstrain.UserError, match=r"does not have the weights of this run's base.*--base"):
        dstrain.export(outcome.output, tmp_path / "out")
    dstrain.export(outcome.output, tmp_path / "out", base=str(masked_model()))
    torch.testing.assert_close(stock(tmp_path / "out").state_dict(), stock(outcome.model).state_dict())


def test_an_export_from_a_newer_release_is_refused(run, tmp_path):
    description = shutil.copytree(run.model, tmp_path / "model") / "dstrain.json"
    description.write_text(json.dumps({"format_version": 3}))
    with pytest.raises(dstrain.UserError, match="newer dstrain"):
        dstrain.load(tmp_path / "model")


def test_writing_holds_one_tensor_at_a_time(tmp_path):
    specs = {
        "a": TensorSpec((2, 3), torch.bfloat16),
        "b": TensorSpec((), torch.int64),
        "c": TensorSpec((0,), torch.float32),
        "d": TensorSpec((5,), torch.float32),
    }
    alive = []

    def produce(name):
        assert all(reference() is None for reference in alive)
        tensor = torch.full(specs[name].shape, ord(name), dtype=specs[name].dtype)
        alive.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    write_safetensors(tmp_path / "file", specs, produce)
    expected = {name: torch.full(spec.shape, ord(name), dtype=spec.dtype) for name, spec in specs.items()}
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "file"), expected)
