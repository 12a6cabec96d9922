"""Released diffusion checkpoints load onto stock classes, and their code never runs."""

import json
import shutil
from functools import cache

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from dstrain.errors import UserError
from dstrain.models.hf.architecture import load_architecture
from dstrain.models.hf.export_format import write_export
from dstrain.models.hf.export_info import ExportInfo
from dstrain.models.hf.weight_files import open_weights
from dstrain.models.meta_model import build_meta_model
from tests.released_formats import KINDS, save_llada, save_released, write_json

IDS = torch.randint(256, (1, 13), generator=torch.Generator().manual_seed(0))
ABSENT = object()


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return cache(lambda kind: save_released(tmp_path_factory.mktemp("released"), kind))


@pytest.fixture
def variant(released, tmp_path_factory):
    """Load a copy of a checkpoint with other values in its config, and only those of its files that match."""

    def load(kind, name="model", files="*.j*", **settings):
        source, folder = released(kind).folder, tmp_path_factory.mktemp("variant") / name
        folder.mkdir(parents=True)
        for path in source.glob(files):
            shutil.copy(path, folder)
        values = json.loads((source / "config.json").read_text()) | settings
        write_json(
            folder / "config.json", {key: value for key, value in values.items() if value is not ABSENT}
        )
        return load_architecture(str(folder))

    return load


def exported(folder, target):
    """Pass a checkpoint through dstrain's loader and exporter, and open it with transformers alone."""
    architecture = load_architecture(str(folder))
    weights = build_meta_model(architecture, open_weights(folder), dict).weights
    info = ExportInfo(method={}, max_length=8, step=0, base_model=str(folder))
    write_export(target, architecture, weights, info, torch.float32)
    [class_name] = json.loads((target / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, class_name).from_pretrained(target, output_loading_info=True)
    assert not any(report.values())
    return model


def full_logits(model):
    if model.config.model_type == "modernbert":
        return model(IDS).logits[0]
    return model(IDS, attention_mask=torch.zeros(1, 1, IDS.shape[1], IDS.shape[1])).logits[0]


def plain_llada(weights, config, ids):
    """LLaDA's forward pass, from its own config and its own weights' names."""
    length, size = len(ids), config["d_model"] // config["n_heads"]
    angles = torch.arange(length)[:, None] * config["rope_theta"] ** -(torch.arange(0, size, 2) / size)

    def linear(name, x):
        return x @ weights[f"model.transformer.{name}.weight"].T

    def norm(name, x):
        scale = (x.square().mean(-1, keepdim=True) + config["rms_norm_eps"]).rsqrt()
        return x * scale * weights[f"model.transformer.{name}.weight"]

    def heads(name, x):
        split = linear(name, x).view(length, -1, size).transpose(0, 1)
        return split.repeat_interleave(config["n_heads"] // len(split), 0)

    def rotate(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    x = weights["model.transformer.wte.weight"][ids]
    for block in (f"blocks.{layer}" for layer in range(config["n_layers"])):
        query, key, value = (heads(f"{block}.{one}_proj", norm(f"{block}.attn_norm", x)) for one in "qkv")
        attended = (rotate(query) @ rotate(key).mT / size**0.5).softmax(-1) @ value
        x = x + linear(f"{block}.attn_out", attended.transpose(0, 1).flatten(1))
        normed = norm(f"{block}.ff_norm", x)
        gated = F.silu(linear(f"{block}.ff_proj", normed)) * linear(f"{block}.up_proj", normed)
        x = x + linear(f"{block}.ff_out", gated)
    return linear("wte" if config["weight_tying"] else "ff_out", norm("ln_f", x))


@pytest.mark.parametrize(("tied", "shards", "key_value_heads"), [(False, 3, 4), (True, 1, 2), (True, 2, 1)])
def test_llada_as_a_llama_computes_what_llada_does(tmp_path, tied, shards, key_value_heads):
    _, _, config = save_llada(tmp_path, tied, shards, key_value_heads)
    write_json(tmp_path / "config.json", config)
    weights = {name: one for path in tmp_path.glob("*.safetensors") for name, one in load_file(path).items()}
    model = exported(tmp_path, tmp_path / "export")
    torch.testing.assert_close(full_logits(model), plain_llada(weights, config, IDS[0]))
    assert model.get_input_embeddings().padding_idx is None


@given(
    ends=st.tuples(st.integers(0, 16 * 22), st.integers(0, 16 * 22)).map(sorted).filter(lambda e: e[0] < e[1])
)
def test_a_renamed_tensor_is_read_by_slices(released, ends):
    folder, stock, _ = released("llada")
    name = "model.layers.1.mlp.down_proj.weight"
    assert open_weights(folder).read(name, *ends).equal(stock.get_parameter(name).flatten()[slice(*ends)])


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_needs_only_transformers(released, kind, tmp_path, monkeypatch):
    folder, stock, tokenizer = released(kind)
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("asked whether to trust remote code"))
    export = tmp_path / "export"
    model = exported(folder, export)
    assert type(model) is type(stock)
    torch.testing.assert_close(full_logits(model), full_logits(stock))
    for name in ("config.json", "tokenizer_config.json"):
        assert not {"auto_map", "attn_implementation"} & json.loads((export / name).read_text()).keys()
    turns = [{"role": "user", "content": "Hund und 12 Katzen"}]
    saved = transformers.AutoTokenizer.from_pretrained(export)
    assert saved.apply_chat_template(turns)["input_ids"] == tokenizer.apply_chat_template(turns)["input_ids"]
    assert load_architecture(str(export)).diffusion == load_architecture(str(folder)).diffusion
    assert not (folder / "imported").exists()


@pytest.mark.parametrize(
    ("kind", "mask", "ends", "rest"),
    [
        ("llada", "<|mdm_mask|>", ["<|endoftext|>", "<|eot_id|>"], {}),
        ("dream", "<|mask|>", ["<|endoftext|>", "<|im_end|>"], {"shift": True}),
        ("sdar", "<|MASK|>", ["<|endoftext|>", "<|im_end|>"], {"objective": "block", "block_size": 4}),
        ("a2d-mdlm", "<|mask|>", ["<|im_end|>"], {}),
        ("a2d-bd3lm", "<|mask|>", ["<|im_end|>"], {"objective": "block", "block_size": 32}),
        ("modernbert-chat", "[MASK]", ["[PAD]"], {"end_text": "[/Answer]"}),
    ],
)
def test_the_config_says_how_the_model_was_trained(released, monkeypatch, messages, kind, mask, ends, rest):
    folder, _, tokenizer = released(kind)
    with monkeypatch.context() as patch:
        patch.delattr(transformers.AutoTokenizer, "from_pretrained")
        architecture = load_architecture(str(folder))
    mask_id, *end_ids = tokenizer.convert_tokens_to_ids([mask, *ends])
    expected = {"objective": "canvas", "mask_token_id": mask_id, "end_token_ids": end_ids} | rest
    assert architecture.diffusion.model_dump(exclude_defaults=True) == expected
    assert not messages()
    [typed] = architecture.tokenizer.encode([f"eins {mask}"])
    assert mask_id not in typed
    assert architecture.tokenizer.decode(typed) == f"eins {mask}"


@pytest.mark.parametrize("kind", ["dream", "sdar"])
def test_a_remote_tokenizer_gives_qwen2s_ids(released, kind):
    folder, _, qwen2 = released(kind)
    stock = load_architecture(str(folder)).tokenizer.stock
    assert type(stock) is transformers.Qwen2Tokenizer
    assert stock.get_vocab() == qwen2.get_vocab()

    @given(st.lists(st.sampled_from(["Hund", " und", "12", "\n\n", "e\u0301", "<|im_end|>"]) | st.text()))
    def check(pieces):
        assert stock.encode("".join(pieces)) == qwen2.encode("".join(pieces))

    check()


@pytest.mark.parametrize(
    ("kind", "mask", "ends"),
    [("llada", 126336, [7, 126348]), ("dream", 151666, [7, 151645]), ("sdar", 151669, [7, 151645])],
)
def test_without_tokenizer_files_the_released_ids_hold(variant, kind, mask, ends):
    settings = {"vocab_size": 152064, "embedding_size": ABSENT, "mask_token_id": ABSENT, "eos_token_id": 7}
    info = variant(kind, files="config.json", **settings).diffusion
    assert (info.mask_token_id, info.end_token_ids) == (mask, ends)


def test_the_configs_mask_comes_first_and_no_id_is_outside_the_vocabulary(variant):
    assert variant("sdar", mask_token_id=0).diffusion.mask_token_id == 0
    assert variant("dream", files="config.json", eos_token_id=[7, 9]).diffusion.end_token_ids == [7, 9]
    with pytest.raises(UserError, match="Set mask_token_id"):
        variant("sdar", files="config.json")


@pytest.mark.parametrize(
    ("kind", "name", "settings", "block_size"),
    [
        ("a2d-mdlm", "model", {"block_size": 8}, 8),
        ("a2d-bd3lm", "x-bd3lm", {"block_size": None}, None),
        ("a2d-mdlm", "Qwen-BD3LM-v1", {}, 32),
        ("a2d-bd3lm", "mdlm/model", {}, 32),
        ("a2d-mdlm", "mdlm/runs/bd3lm/alpaca/checkpoint-final", {"_name_or_path": ABSENT}, 32),
        ("sdar", "SDAR-4B-Chat-b16", {}, 16),
        ("sdar", "SDAR-4B-Chat-b16", {"block_size": 8}, 8),
    ],
)
def test_the_block_size_comes_from_the_config_or_the_name(
    variant, messages, kind, name, settings, block_size
):
    info = variant(kind, name, **settings).diffusion
    assert (info.objective, info.block_size) == ("block" if block_size else "canvas", block_size)
    assert not messages()


def test_an_a2d_model_that_does_not_say_gets_full_attention_and_one_warning(variant, messages):
    architecture = variant("a2d-bd3lm", _name_or_path=ABSENT)
    assert load_architecture(architecture.name).diffusion.objective == "canvas"
    assert messages().count('add "block_size" to its config.json') == 1


@pytest.mark.parametrize("stock_type", ["llama", "qwen2", "qwen3"])
def test_a2d_keeps_its_sizes_and_drops_sliding_windows(variant, stock_type):
    windows = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention"] * 2}
    config = variant("a2d-mdlm", model_type=f"a2d-{stock_type}", max_window_layers=0, **windows).config
    assert (config.model_type, config.head_dim, config.rope_parameters["rope_theta"]) == (stock_type, 8, 1e6)
    assert getattr(config, "sliding_window", None) is None
    assert "sliding_attention" not in getattr(config, "layer_types", [])


def test_llada_has_its_own_defaults(variant):
    config = variant(
        "llada", mlp_hidden_size=None, n_kv_heads=None, embedding_size=None, vocab_size=999
    ).config
    assert (config.intermediate_size, config.num_key_value_heads, config.vocab_size) == (64, 4, 999)
    assert variant("llada", n_kv_heads=None, multi_query_attention=True).config.num_key_value_heads == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_config_that_states_its_objective_is_believed(variant, kind):
    stated = {"objective": "block", "mask_token_id": 3, "block_size": 2}
    assert variant(kind, diffusion=stated).config.diffusion == stated


def test_a_wrong_statement_is_refused(variant):
    with pytest.raises(UserError, match=r"Correct diffusion\.objective in the config\.json"):
        _ = variant("dream", diffusion={"objective": "mdlm", "mask_token_id": 3}).diffusion


def test_other_modernberts_stay_as_they_are(masked_model, variant):
    assert load_architecture(str(masked_model("modernbert"))).diffusion is None
    folder = variant("modernbert-chat").folder
    (folder / "dstrain.json").write_text("{}")  # an export from before configs had `diffusion`
    assert load_architecture(str(folder)).diffusion is None


def test_modernbert_chat_is_known_by_a_template_in_the_tokenizers_config_too(variant):
    folder = variant("modernbert-chat").folder
    template = folder / "chat_template.jinja"
    write_json(
        folder / "tokenizer_config.json", {"chat_template": template.read_text(), "pad_token": "[PAD]"}
    )
    template.unlink()
    architecture = load_architecture(str(folder))
    assert architecture.diffusion.end_text == "[/Answer]"
    assert architecture.diffusion.mask_token_id == architecture.tokenizer.stock.get_vocab()["[MASK]"]


ON = ["include_bias", "include_qkv_bias", "bias_for_layer_norm", "alibi", "scale_logits", "input_emb_norm"]
MISFITS = [
    *(("llada", key, True) for key in [*ON, "attention_layer_norm"]),
    *(("llada", "model_type", name) for name in ("lladamoe", "llada2_moe")),
    ("llada", "block_type", "sequential"),
    ("llada", "layer_norm_type", "gemma_rms"),
    ("llada", "layer_norm_with_affine", False),
    ("llada", "activation_type", "swiglu"),
    ("llada", "clip_qkv", 8.0),
    ("llada", "rope", False),
    ("llada", "block_group_size", 2),
    ("llada", "num_experts", 64),
    ("dream", "block_size", 32),
    ("sdar", "model_type", "sdar_moe"),
    ("sdar", "use_sliding_window", True),
    ("sdar", "block_size", 0),
    ("a2d-mdlm", "block_size", "32"),
]


@pytest.mark.parametrize(("kind", "key", "value"), MISFITS)
def test_a_variant_that_does_not_fit_is_refused_by_its_key(variant, kind, key, value):
    with pytest.raises(UserError, match=f"has {key}: {json.dumps(value)} in its config.json"):
        variant(kind, **{key: value})


@pytest.mark.parametrize(("kind", "key"), [("llada", "d_model"), ("llada", "rope"), ("dream", "hidden_size")])
def test_a_missing_key_is_named(variant, kind, key):
    with pytest.raises(UserError, match=f"lacks {key}, "):
        variant(kind, **{key: ABSENT})


def test_a_quantised_or_malformed_config_gets_a_message(variant):
    with pytest.raises(UserError, match="is quantised"):
        variant("llada", quantization_config={"bits": 4})
    with pytest.raises(UserError, match=r"Cannot use the config\.json"):
        variant("llada", d_model="wide")
