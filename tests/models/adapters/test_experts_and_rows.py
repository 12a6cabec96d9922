"""LoRA on experts, routers, hybrids and tokens' rows, beside stock peft."""

import json
from functools import cache

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import dstrain
from dstrain.config.adapter import AdapterConfig
from dstrain.errors import UserError
from dstrain.models.adapters.files import saved_adapter
from dstrain.models.adapters.lora import add_lora
from dstrain.models.adapters.swapping import AdapterSlot
from dstrain.models.adapters.targets import short_names, targeted_layers
from dstrain.storage.tensors import Overlay
from dstrain.training.spec import build_run_spec
from tests import tiny_lms
from tests.launching import train_each, train_here
from tests.reference import logged, saved_tensors, train_plainly
from tests.tiny_types import save_tiny

SFT = ("method.name=sft", "train.steps=2", "train.eps=1e-4", "train.router_loss_weight=0")
IDS = torch.tensor([[0, 11, 4, 13, 3, 20, 2]])
ROWS = "model.adapter.tokens=['</s>', 11, 12, 40]"
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, lm):
    def folder(kind):
        return (
            lm(kind) if kind in ("llama", "qwen3", "t5") else save_tiny(tmp_path_factory.mktemp(kind), kind)
        )

    return cache(folder)


def logits(model):
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(input_ids=IDS, use_cache=False, **decoder).logits


def in_peft(base, adapter, **options):
    return peft.PeftModel.from_pretrained(tiny_lms.load_stock(base), adapter, **options).eval()


def in_dstrain(folder):
    return dstrain.load(folder).network.model


ALL = "model.adapter.targets=all-linear"
VARIANTS = {
    "experts": ("qwen3_moe", [ALL, ROWS]),
    "transposed experts, checkpointed": ("gpt_oss", [ALL, "train.gradient_checkpointing=true"]),
    "routed and shared experts": ("deepseek_v3", ["model.adapter.targets=[down_proj]"]),
    "hybrid": ("falcon_h1", []),
    "tied rows": ("llama", [ROWS]),
    "seq2seq rows": ("t5", [ROWS]),
}


@pytest.fixture(scope="module")
def runs(make_config, tiny, tmp_path_factory):
    """Each variant's config. The same run with no learning rate lies in `start` beside it."""
    folder = tmp_path_factory.mktemp("runs")
    common = (*SFT, "model.adapter={rank: 3, alpha: 5}", "train.lr=0.05", "train.micro_batch_tokens=50")
    configs = {
        name: make_config(folder / name / "run", *common, f"model.name={tiny(kind)}", *extra)
        for name, (kind, extra) in VARIANTS.items()
    }
    train_each(configs.values(), ranks=2)
    for name, config in configs.items():
        train_here(config, f"output={folder / name / 'start'}", "train.lr=0", "train.steps=1")
    return configs


@pytest.mark.parametrize("name", VARIANTS)
def test_two_ranks_train_and_export_what_plain_peft_learns(runs, name, tmp_path):
    config, spec = runs[name], build_run_spec(runs[name])
    model = in_peft(config.model.name, f"{config.output}/../start/model", is_trainable=True)
    torch.testing.assert_close(logits(model), before := logits(tiny_lms.load_stock(config.model.name)))
    trace = train_plainly(
        {key: weight for key, weight in model.named_parameters() if weight.requires_grad},
        lambda step: tiny_lms.stock_loss(model, spec.step_source(step)),
        [spec.schedule.rate(step) for step in (1, 2)],
        config.train,
    )
    assert logged(config.output, "loss") == pytest.approx(trace.losses, rel=1e-4)
    assert all(value.any() for key, value in saved_tensors(config.output).items() if ".lora_B." in key)

    adapter, expected = f"{config.output}/model", logits(model)
    merged = dstrain.export(config.output, tmp_path / "merged", merge=True)
    assert not torch.allclose(expected, before, atol=1e-2)
    for loaded in (in_peft(config.model.name, adapter), in_dstrain(adapter), tiny_lms.load_stock(merged)):
        torch.testing.assert_close(logits(loaded), expected, atol=1e-3, rtol=1e-3)


def test_all_linear_adapts_what_peft_does(runs):
    base = runs["experts"].model.name
    theirs = peft.get_peft_model(tiny_lms.load_stock(base), peft.LoraConfig(target_modules="all-linear"))
    ours = load_file(f"{runs['experts'].output}/model/adapter_model.safetensors")
    assert {key for key in ours if ".lora_" in key} == set(peft.get_peft_model_state_dict(theirs))


@pytest.mark.parametrize("name", ["experts", "tied rows"])
def test_an_adapter_trains_further_swaps_and_merges(runs, name, tmp_path):
    config, adapter = runs[name], f"{runs[name].output}/model"
    expected = logits(in_dstrain(adapter))
    same = ["model.adapter={rank: 3, alpha: 5, targets: [], tokens: []}", "train.lr=0"]
    again = train_here(config, f"output={tmp_path / 'again'}", f"model.name={adapter}", *same)
    torch.testing.assert_close(logits(in_dstrain(again.model)), expected)

    dstrain.merge([adapter, again.model], tmp_path / "merged", weights=[1.5, -0.5])
    torch.testing.assert_close(logits(in_peft(config.model.name, tmp_path / "merged")), expected, **CLOSE)
    dstrain.merge([adapter, again.model], tmp_path / "whole", algorithm="ties", density=1)
    torch.testing.assert_close(logits(tiny_lms.load_stock(tmp_path / "whole")), expected, **CLOSE)

    model = tiny_lms.load_stock(config.model.name)
    before, slot = logits(model), AdapterSlot(model)
    slot.put(saved_adapter(tmp_path / "merged", "merged"))
    torch.testing.assert_close(logits(model), expected, **CLOSE)
    slot.put(saved_adapter(tmp_path / "again" / "model", "again"))
    torch.testing.assert_close(logits(model), expected, **CLOSE)
    assert not torch.allclose(before, expected, atol=1e-2)


@pytest.mark.parametrize(
    ("kind", "settings", "saving"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}, {}),
        ("gpt_oss", {"target_parameters": ["mlp.experts.down_proj"]}, {}),
        ("jetmoe", {"target_parameters": ["mlp.input_linear.weight"]}, {}),
        ("qwen3", {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"1.self_attn.q_proj": 3}}, {}),
        ("qwen3", {}, {"save_embedding_layers": True}),
        ("llama", {}, {"save_embedding_layers": True}),
        ("qwen3", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}, {}),
        ("llama", {"modules_to_save": ["lm_head"]}, {}),
        ("llama", {"modules_to_save": ["embed_tokens"]}, {}),
        ("qwen3", {"trainable_token_indices": [13, 4]}, {}),
        ("llama", {"trainable_token_indices": [13, 4]}, {"save_embedding_layers": True}),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_that_peft_wrote_gives_its_logits(tiny, tmp_path, kind, settings, saving):
    model = peft.get_peft_model(tiny_lms.load_stock(tiny(kind)), peft.LoraConfig(r=2, **settings)).eval()
    torch.manual_seed(0)
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data = weight.data + 0.1 * torch.randn_like(weight)
    model.save_pretrained(tmp_path, **saving)
    torch.testing.assert_close(logits(in_dstrain(tmp_path)), logits(model), **CLOSE)


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_with_its_own_head_does_not_lose_it(make_config, tiny, tmp_path):
    settings = peft.LoraConfig(r=2, lora_alpha=2, modules_to_save=["lm_head"])
    model = peft.get_peft_model(tiny_lms.load_stock(tiny("qwen3")), settings)
    model.save_pretrained(tmp_path / "copy")
    model.lm_head.modules_to_save.default.weight.data += 1
    model.save_pretrained(tmp_path / "own")
    config = make_config(tmp_path / "run", *SFT, "model.adapter={rank: 2}")
    assert train_here(config, f"model.name={tmp_path / 'copy'}").model
    with pytest.raises(UserError, match=r"holds its own lm_head\.weight"):
        train_here(config, f"model.name={tmp_path / 'own'}", f"output={tmp_path / 'next'}")
    with pytest.raises(UserError, match=r"holds its own lm_head\.weight"):
        dstrain.merge([tmp_path / "copy", tmp_path / "own"], tmp_path / "merged")


def test_the_backward_pass_keeps_no_changed_copy_of_the_experts(tiny):
    model = tiny_lms.load_stock(tiny("qwen3_moe"))
    own = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    add_lora(model, Overlay(), AdapterConfig(rank=1, targets=("experts",)), 0, None)
    for weight in model.parameters():
        if weight.is_meta:
            torch.utils.swap_tensors(weight, torch.nn.Parameter(torch.randn(weight.shape)))
    stack, kept = model.model.layers[0].mlp.experts.down_proj.nbytes, []

    def pack(tensor):
        if tensor.untyped_storage().data_ptr() not in own:
            kept.append(tensor.untyped_storage().nbytes())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model.model(IDS[:, :2]).last_hidden_state.sum().backward()
    assert 0 < max(kept) < stack


@pytest.mark.parametrize(
    ("kind", "targets", "names"),
    [
        ("qwen3_moe", ["gate_proj"], ["gate_up_proj"]),
        ("mixtral", ["w2", "gate"], ["down_proj", "gate"]),
        ("mixtral", [], ["q_proj", "v_proj"]),
        ("mamba", [], ["in_proj"]),
        ("nemotron_h", [], ["down_proj", "in_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"]),
    ],
)
def test_targets_stand_for_layers_that_work(tiny, kind, targets, names):
    assert short_names(targeted_layers(tiny_lms.load_stock(tiny(kind)), targets)) == names


@pytest.mark.parametrize(
    ("kind", "setting", "message"),
    [
        ("falcon_h1", "targets: [out_proj]", "cannot adapt out_proj, since Mamba's kernels"),
        ("zamba", "targets: [q_proj]", "cannot adapt q_proj, since its weight is tied"),
        ("deepseek_v4", "targets: [o_a_proj]", "cannot adapt o_a_proj, since it is several matrices"),
        ("qwen3", "targets: [lm_head]", r"list them in model\.adapter\.tokens"),
        ("qwen3", "tokens: ['<|im_ned|>']", r"not one token.*model\.add_tokens.*<\|im_end\|>"),
        ("qwen3", "tokens: [9999]", "none for 9999"),
    ],
)
def test_what_cannot_be_adapted_is_refused(make_config, tiny, tmp_path, kind, setting, message):
    with pytest.raises(UserError, match=message):
        train_here(make_config(tmp_path, *SFT, f"model.name={tiny(kind)}", f"model.adapter={{{setting}}}"))


def test_a_run_keeps_the_layers_that_its_checkpoint_has(make_config, tiny, tmp_path, monkeypatch):
    config = make_config(tmp_path, *SFT, f"model.name={tiny('qwen3')}", "model.adapter={rank: 2}")
    with monkeypatch.context() as earlier_defaults:
        earlier_defaults.setitem(
            peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING, "qwen3", ["o_proj"]
        )
        train_here(config, "train.stop_after=1")
    adapter = json.loads((tmp_path / train_here(config).model / "adapter_config.json").read_text())
    assert short_names(adapter["target_modules"]) == ["o_proj"]


def test_a_stop_token_that_cannot_be_learnt_gets_a_warning_whose_advice_works(
    make_config, tiny, tmp_path, messages
):
    base = tiny_lms.load_stock(tiny("qwen3"))
    with torch.no_grad():
        base.lm_head.weight[2:6] = base.lm_head.weight[2]
    base.save_pretrained(tmp_path / "base")
    tiny_lms.make_byte_tokenizer().save_pretrained(tmp_path / "base")
    config = make_config(tmp_path / "run", *SFT, f"model.name={tmp_path / 'base'}", "model.adapter={rank: 2}")

    def chance_among_the_alike(*overrides):
        model = in_dstrain(train_here(config, *overrides).model)
        return F.softmax(logits(model)[0, :, 2:6], -1)[:, 0].max().item()

    assert chance_among_the_alike() == pytest.approx(0.25)
    warning, _, advice = messages().partition("3 other tokens'. Set ")
    assert "unlikely to learn the stop token </s>" in warning
    assert chance_among_the_alike(f"output={tmp_path / 'rows'}", advice.partition(" with")[0]) > 0.251
    train_here(config, f"output={tmp_path / 'sound'}", f"model.name={tiny('qwen3')}")
    assert "stop token" not in messages()
