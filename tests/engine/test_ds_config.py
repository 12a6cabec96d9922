import json

import pytest

from dstrain.config.schema import TrainConfig
from dstrain.engine.ds_config import ZeroSettings, config_for_deepspeed, ds_config_for, read_ds_config
from dstrain.errors import UserError
from tests.launching import train_here
from tests.reference import logged

TRAIN = TrainConfig(batch_size=8, max_grad_norm=0.5)


def read(tmp_path, **sections):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3}, **sections}))
    return ds_config_for(str(tmp_path / "ds.json"), TRAIN, "fp32", width=1024)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"zero_optimization": {"stage": 2}}, "stage 2.*zero3_resident"),
        ({"gradient_clipping": 1.0}, r"gradient_clipping to 1,.*max_grad_norm is 0\.5"),
        ({"train_batch_size": 32}, "train_batch_size to 32.*batch_size is 8"),
        ({"bf16": {"enabled": True}}, "bf16.enabled to true.*precision is fp32"),
        ({"fp16": {"enabled": True}}, "fp16.enabled to true"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, r"0\.1.*train\.lr"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "NVMe"),
        ({"zero_optimization": {"stage": 3, "legacy_stage1": True}}, "legacy_stage1"),
        ({"bfloat16": {"enabled": "true"}}, "bf16.enabled to true.*precision is fp32"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, 'optimizer.type to "Adam"'),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}}, r"train\.warmup_steps"),
        ({"zero_optimization": {"stage": 3, "max_live_parameters": "many"}}, 'cannot be "many"'),
        (
            {"zero_optimization": {"stage": 3, "max_live_parameters": 1, "stage3_max_live_parameters": 2}},
            "stage3_max_live_parameters twice",
        ),
    ],
)
def test_a_file_that_contradicts_the_run_is_refused(tmp_path, sections, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, **sections)


def test_a_file_written_for_the_transformers_trainer_is_completed(tmp_path):
    config = read(
        tmp_path,
        zero_optimization={"stage": 3, "reduce_bucket_size": "auto", "sub_group_size": 123},
        optimizer={"type": "AdamW", "params": {"lr": "auto"}},
        gradient_clipping="auto",
        bf16={"enabled": "auto"},
    )
    assert "optimizer" not in config
    assert (config["gradient_clipping"], config["bf16"]["enabled"]) == (0.5, False)
    assert config["zero_optimization"]["reduce_bucket_size"] == 12 * 1024**2
    assert config["zero_optimization"]["sub_group_size"] == 123


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean 'zero3_offload'"):
        read_ds_config("zero3_ofload", TRAIN, "fp32")


def test_every_name_that_deepspeed_has_for_a_key_means_what_it_does_there(tmp_path):
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    for name, field in DeepSpeedZeroConfig.model_fields.items():
        successor = (field.json_schema_extra or {}).get("new_param")
        if not (field.alias or successor):
            continue
        zero = {"stage": 3, name: 7 if field.annotation is int else True}
        config, theirs = read(tmp_path, zero_optimization=zero), DeepSpeedZeroConfig(**zero)
        ours = DeepSpeedZeroConfig(**config_for_deepspeed(config)["zero_optimization"])
        meant = successor if successor in DeepSpeedZeroConfig.model_fields else name
        assert getattr(ours, meant) == getattr(theirs, meant), name


def test_short_names_reach_the_gathers(tmp_path):
    sizes = {"prefetch_bucket_size": 1, "max_live_parameters": "2", "max_reuse_distance": 3.0}
    sizes |= {"param_persistence_threshold": 4, "model_persistence_threshold": 5}
    settings = ZeroSettings.of(read(tmp_path, zero_optimization={"stage": 3, **sizes}), ranks=2)
    assert list(vars(settings).values())[:5] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_deepspeed_takes_it_trains_alike_and_names_what_has_no_effect(
    make_config, tmp_path, caplog, encoding
):
    text = """{
      // what we use on the cluster
      zero_optimization: {"stage": "3", "cpu_offload": true, "max_reuse_distance": 1e9, "sub_group_size": 0,},
      "optimizer": {"type": "adam", "params": {"lr": 0.01, "betas": "auto", "torch_adam": true}},
      "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0, "warmup_max_lr": "auto"}},
      "communication_data_type": "FP32", "gradient_accumulation_steps": 1,
      "train_micro_batch_size_per_gpu": 4,
      "torch_autocast": {"enabled": true, "dtype": "bfloat16"}, "wandb": {"enabled": false},
    }"""
    (tmp_path / "ds.json").write_text(text, encoding=encoding)
    config = make_config(tmp_path / "own", "train.steps=2", f"deepspeed={tmp_path / 'ds.json'}")
    zero = read_ds_config(config.deepspeed, config.train, "fp32")["zero_optimization"]
    assert zero["offload_optimizer"] == {"device": "cpu"}
    named = [
        record.getMessage().split()[0] for record in caplog.records if "no effect" in record.getMessage()
    ]
    assert named == ["torch_autocast", "train_micro_batch_size_per_gpu"]
    if encoding == "utf-8":
        usual = train_here(config, "deepspeed=zero3", f"output={tmp_path / 'usual'}").output
        assert logged(train_here(config).output, "loss") == pytest.approx(logged(usual, "loss"), rel=1e-5)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"amp": {"enabled": True}}, "Apex"),
        ({"zero_optimization": {"stage": 3, "overlap_coms": True}}, "overlap_coms"),
        ({"deterministic_mode": True}, "deterministic_mode"),
    ],
)
def test_what_deepspeed_refuses_is_a_message(make_config, tmp_path, sections, message):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3}, **sections}))
    with pytest.raises(UserError, match=f"DeepSpeed refuses its config.*{message}"):
        train_here(make_config(tmp_path / "run", "train.steps=1", f"deepspeed={tmp_path / 'ds.json'}"))
