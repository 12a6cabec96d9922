"""What a model becomes: its defaults, its mask token, and the settings that contradict it."""

import shutil

import pytest
import transformers

import dstrain
from dstrain import UserError
from dstrain.config.loading import dump_config, load_config
from dstrain.training.spec import build_run_spec
from tests import tiny_lms
from tests.launching import train_each, train_here


def resolved(config):
    return build_run_spec(config).resolved_config.method.settings


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        (
            "llama",
            "",
            {"shift": True, "canvas": 64, "weighting": "1/t", "length_weight": 0, "stratified": True},
        ),
        (
            "llama",
            "block_size: 4, weighting: linear",
            {"canvas": None, "weighting": "linear", "mask_token": "<|mask|>"},
        ),
        (
            "bert",
            "canvas: 8",
            {"shift": False, "weighting": "1/t", "length_weight": 0, "mask_token": "<mask>"},
        ),
        ("bert", "", {"canvas": None, "weighting": "linear", "length_weight": 0.1, "stratified": False}),
    ],
)
def test_defaults_follow_the_model_and_survive_being_written_out(diffusion_config, kind, settings, expected):
    spec = build_run_spec(diffusion_config(kind, settings))
    values = spec.resolved_config.method.settings
    assert {key: values[key] for key in expected} == expected
    assert values["decoding"]["steps"] == (10 if values["length_weight"] else None)
    assert resolved(load_config(spec.resolved_config)) == values


def test_a_causal_model_must_name_its_method(make_config, lm, tmp_path):
    config = make_config(tmp_path / "run", f"model.name={lm()}")
    (tmp_path / "dumped.yaml").write_text(dump_config(config))  # as `submit` hands it to the job
    for work in (train_here, dstrain.plan, lambda config: train_each([config], 2)):
        with pytest.raises(UserError, match="must name its method"):
            work(tmp_path / "dumped.yaml")
    assert not (tmp_path / "run").exists()


def test_the_mask_takes_a_spare_row_before_a_new_one(diffusion_config, lm, tmp_path):
    size = len(tiny_lms.make_byte_tokenizer())
    roomy = tiny_lms.save_lm(tmp_path, "llama", vocab_size=size + 3)
    for folder, settings, mask, rows in (
        (lm(), "", size, size + 1),
        (roomy, "", size, size + 3),
        (lm(), "mask_token: <|im_end|>", 4, size),
        (lm(), "mask_token: 70", 70, size),
    ):
        architecture = build_run_spec(
            diffusion_config("llama", settings, f"model.name={folder}")
        ).method.architecture
        assert (architecture.diffusion.mask_token_id, architecture.config.vocab_size) == (mask, rows)
        [ids] = architecture.tokenizer.encode(["<|mask|><|im_end|>" + architecture.tokenizer.decode([70])])
        assert ids[-1] == 70 and not {size, 4} & set(ids), "a user's text stays text, and is split as before"


@pytest.fixture(scope="module")
def without_weights(lm, masked_model, tmp_path_factory):
    """Only a message that comes before the weights are opened can name anything but their absence."""

    def copy(folder):
        return shutil.copytree(
            folder, tmp_path_factory.mktemp("bare") / "model", ignore=lambda *_: ["model.safetensors"]
        )

    return copy


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("bert", "shift: true", "method.shift is for causal models"),
        ("bert", "anneal_steps: 5", "opens a causal mask"),
        ("bert", "chat_template: tulu", "needs method.canvas or method.block_size"),
        ("bert", "canvas: 4, length_weight: 0.5", "Remove method.length_weight"),
        ("bert", "decoding: {guidance: 1}", "'guidance' is for canvas and block models"),
        ("bert", "decoding: {steps: null}", "needs a number of steps"),
        ("deberta-v2", "block_size: 4", "Set method.canvas instead"),
        ("esm", "canvas: 4, decoding: {kv_cache: dual}", "dual cache does not work with"),
        ("llama", "length_weight: 0.1", "Remove method.length_weight"),
        ("llama", "anneal_steps: 5, block_size: 4", "cannot go with method.block_size"),
        ("llama", "separator: false", "Remove method.separator"),
        ("llama", "mask_token: <nope>", "which the tokenizer of .* lacks"),
        ("llama", "mask_token: 99999", "has only"),
        ("llama", "mask_token: </s>", "which frames examples"),
        ("llama", "mask_token: <|im_start|>, chat_template: chatml", "which frames examples"),
        ("bert", "mask_token: <s>", "which frames examples"),
        ("llama", "mask_token: <pad>", "whose embedding never trains"),
        ("llama", "timesteps: 7", "Remove method.timesteps"),
        ("llama", "decoding: {kv_cache: block}", "block cache is for block models"),
        ("llama", "block_size: 4, decoding: {kv_cache: prefix}", "use the exact block cache"),
        ("llama", "block_size: 4, decoding: {steps: 8}", "8 steps for 64 blocks"),
        ("llama", "decoding: {length_beams: 5}", "'length_beams' is for answering with a length head"),
        ("llama", "decoding: {length: 5, max_new_tokens: 5}", "either an exact length or max_new_tokens"),
        ("llama", "decoding: {mbr: 4}", "Give a temperature"),
        ("llama", "decoding: {top_p: 0.9}", "'top_p' narrows random samples"),
        ("llama", "decoding: {top_k: 5}", "'top_k' narrows random samples"),
        ("bloom", "", "bloom is not among the types"),
        ("t5", "", "needs a masked or causal language model"),
    ],
)
def test_a_contradiction_is_refused_before_the_weights(
    diffusion_config, without_weights, tmp_path, kind, settings, message
):
    config = diffusion_config(kind, settings, output=tmp_path / "run")
    with pytest.raises(UserError, match=message):
        train_here(config, f"model.name={without_weights(config.model.name)}")


@pytest.mark.parametrize("kind", ["mamba", "jamba", "lfm2", "qwen3_next", "recurrent_gemma", "falcon_h1"])
def test_a_hybrid_is_refused_in_words(diffusion_config, tmp_path, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="recurrent or convolutional layers, which cannot attend in both"):
        build_run_spec(diffusion_config("llama", "", f"model.name={tmp_path}"))


@pytest.fixture(scope="module")
def blocks(diffusion_config, tmp_path_factory):
    settings = "block_size: 4, shift: false"
    return train_here(
        diffusion_config("llama", settings, "train.steps=1", output=tmp_path_factory.mktemp("b"))
    ).model


def test_a_diffusion_model_keeps_its_own_settings_when_it_is_tuned(make_config, blocks):
    def of(*overrides):
        values = resolved(make_config("unused", f"model.name={blocks}", *overrides))
        return values["block_size"], values["canvas"], values["shift"]

    assert [of(), of("method.block_size=8"), of("method.block_size=null")] == [
        (4, None, False),
        (8, None, False),
        (None, 64, False),
    ]
    for setting, message in (
        ("name=sft", "is a diffusion model"),
        ("shift=true", "shift=false"),
        ("mask_token=1", "was trained with"),
    ):
        with pytest.raises(UserError, match=message):
            of(f"method.{setting}")


def test_only_a_causal_mask_is_annealed(make_config, blocks):
    with pytest.raises(UserError, match="is a diffusion model already"):
        resolved(make_config("unused", f"model.name={blocks}", "method={block_size: null, anneal_steps: 3}"))


def test_inference_refuses_before_the_weights(blocks, lm, without_weights, pairs):
    from dstrain.api.generate import generate_one, infill_one

    bare, causal, rows = without_weights(blocks), without_weights(lm()), pairs / "valid.jsonl"
    for message, work in {
        "exact block cache": lambda: generate_one(bare, "eins", decoding={"kv_cache": "dual"}),
        "for answering with a length head": lambda: dstrain.evaluate(
            bare, rows, decoding={"schedule": "cosine"}
        ),
        "cannot see the text after a gap": lambda: infill_one(bare, ["eins", 2, "zwei"]),
        "has positions for 160": lambda: infill_one(bare, ["eins", 200]),
        "number of tokens above 0": lambda: infill_one(bare, ["eins", 0]),
        "Infilling is for diffusion models": lambda: infill_one(causal, ["eins", 2]),
        "elbo is for diffusion models": lambda: dstrain.evaluate(causal, rows, ["elbo"]),
        "no decoding option 'remasking'": lambda: generate_one(
            causal, "eins", decoding={"remasking": "margin"}
        ),
    }.items():
        with pytest.raises(UserError, match=message):
            work()
