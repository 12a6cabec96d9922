"""Gathers grow with the layers and not with the modules, and change no result."""

import json
import shutil

import pytest
import transformers

from dstrain.config.loading import load_config
from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from dstrain.runs.folder import open_run
from dstrain.runs.jsonl import read_jsonl
from tests import tiny
from tests.engine.counting import count
from tests.launching import only_rank, train_each, train_here
from tests.methods.bilevel.tasks import write_tasks
from tests.reference import logged

LAYERS, LAYER = 8, 12 * 16**2
CONSTANT = 14
SFT, CHECKPOINTED = "method.name=sft", "train.gradient_checkpointing=true"
LORA, BOTTLENECK = "model.adapter={kind: lora}", "model.adapter={kind: bottleneck, reduction: 1}"
PLUG_INS = "method.name=tests.engine.plug_ins"
CASES = {
    "diffusion": ("xlm-roberta-xl", ["method.views=2"]),
    "diffusion, checkpointed": ("xlm-roberta-xl", [CHECKPOINTED]),
    "diffusion, no length head": ("xlm-roberta-xl", ["method.length_weight=0"]),
    "diffusion, LoRA": ("xlm-roberta", [LORA]),
    "modernbert": ("modernbert", [CHECKPOINTED]),
    "cmlm": ("bert", ["method.name=cmlm"]),
    "llama": ("llama", [SFT]),
    "llama, LoRA, checkpointed": ("llama", [SFT, LORA, CHECKPOINTED]),
    "gpt2, bottlenecks": ("gpt2", [SFT, BOTTLENECK]),
    "t5": ("t5", [SFT]),
    "t5, LoRA, checkpointed": ("t5", [SFT, LORA, CHECKPOINTED]),
    "the plain path": ("bloom", [SFT, CHECKPOINTED]),
}
WITH_MORE_PASSES = {
    "reference": ("llama", [SFT, "method.kl_weight=0.1", CHECKPOINTED]),
    "bilevel": ("t5", ["method.name=bilevel", "method.inner_steps=3", "method.prefix_length=2"]),
    "plug-in": ("bert", [f"{PLUG_INS}:ReadsWeights"]),
}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("gathers"))


@pytest.fixture(scope="module")
def small_buffers(scratch):
    """A DeepSpeed config that fetches one layer ahead. The usual one would gather a tiny model whole."""

    def write(**more):
        sizes = {"stage3_prefetch_bucket_size": LAYER, "stage3_max_live_parameters": 3 * LAYER}
        zero = {"stage": 3, "stage3_max_reuse_distance": 0, "reduce_bucket_size": LAYER, **sizes, **more}
        (path := scratch / f"zero{'-'.join(more)}.json").write_text(json.dumps({"zero_optimization": zero}))
        return f"deepspeed={path}"

    return write


@pytest.fixture(scope="module")
def configure(make_config, masked_model, lm, scratch, small_buffers):
    def make(kind, overrides):
        folder = scratch / kind
        if not folder.exists():
            shutil.copytree(masked_model(kind) if "bert" in kind else lm(kind), folder)
            deepen(folder)
        data = [f"data.train={scratch / 'tasks'}", "data.max_length=96"] * (
            "method.name=bilevel" in overrides
        )
        config = make_config("unused", f"model.name={folder}", small_buffers(), "train.lr=1e-3", *data)
        return load_config(config, overrides).model_dump(mode="json")

    return make


def deepen(folder):
    values = json.loads((folder / "config.json").read_text())
    depths = {"num_hidden_layers": LAYERS, "n_layer": LAYERS, "num_layers": LAYERS // 2}
    depths["num_decoder_layers"] = LAYERS // 2
    values = {key: depths.get(key, value) for key, value in values.items() if key != "layer_types"}
    config = transformers.AutoConfig.for_model(**values)
    kind = getattr(transformers, values["architectures"][0])
    auto_class = type("Auto", (), {"from_config": kind})
    tiny.save_model(folder, auto_class, config, transformers.AutoTokenizer.from_pretrained(folder))


def count_on(ranks, configs):
    return run_job(Job("tests.engine.counting:count_each", {"configs": configs}), ranks)


@pytest.fixture(scope="module")
def counts(configure):
    cases = {name: configure(*case) for name, case in (CASES | WITH_MORE_PASSES).items()}
    for name, extra in (("bf16", []), ("bf16, reduced in fp32", ["train.reduce_in_fp32=true"])):
        cases[name] = configure("llama", [SFT, "train.precision=bf16", *extra])
    return count_on(2, cases)


def gathered_elements(step):
    return sum(elements for elements, _, _ in step["gathers"])


def assert_same_training(steps, expected):
    for key in ("loss", "grad_norm", "hypergrad_norm"):
        values = [step.get(key) and pytest.approx(step[key], rel=1e-4) for step in expected]
        assert [step.get(key) for step in steps] == values, key


@pytest.mark.parametrize("name", CASES)
def test_a_micro_batch_gathers_each_layer_twice(counts, name):
    for step in counts[name]["steps"]:
        assert step["micro-batches"] == 1
        assert 2 * LAYERS - 2 <= len(step["gathers"]) <= 2 * LAYERS + CONSTANT
        assert gathered_elements(step) <= 2.2 * counts[name]["weights"]
        assert len(step["after the update"]) <= 1, "biases and norms come in one call"


@pytest.mark.parametrize("name", CASES | WITH_MORE_PASSES)
def test_two_ranks_train_as_one_that_gathers_nothing(counts, configure, name):
    alone = count(only_rank(), configure(*(CASES | WITH_MORE_PASSES)[name]))["steps"]
    assert not any(step["gathers"] for step in alone)
    assert_same_training(counts[name]["steps"], alone)


def test_the_length_head_adds_only_gathers_of_itself(counts):
    with_head, without = (counts[name]["steps"][-1] for name in ("diffusion", "diffusion, no length head"))
    assert len(with_head["gathers"]) - len(without["gathers"]) == 2


def test_a_reference_adds_one_gather_of_each_layer(counts):
    for step in counts["reference"]["steps"]:
        assert len(step["gathers"]) <= 3 * LAYERS + CONSTANT


def test_an_outer_step_gathers_each_layer_once_a_sweep(counts):
    """Two sweeps for each of two gradients, and for each of two products two sweeps and the vector."""
    inner, _, with_outer = counts["bilevel"]["steps"]
    assert with_outer["hypergrad_norm"] > 0
    assert len(with_outer["gathers"]) - len(inner["gathers"]) <= 10 * (LAYERS + CONSTANT // 2)


def test_gradients_are_summed_in_fp32_on_request(counts):
    for name, dtype in (("bf16", "torch.bfloat16"), ("bf16, reduced in fp32", "torch.float32")):
        step = counts[name]["steps"][0]
        assert {kind for _, kind, _ in step["reduced"]} == {dtype}
        assert {kind for _, kind, _ in step["gathers"]} == {"torch.bfloat16"}
        assert step["grad_norm"] == pytest.approx(counts["llama"]["steps"][0]["grad_norm"], rel=0.05)


def test_hierarchical_shards_cross_groups_once_a_step(configure, small_buffers):
    settings = [
        small_buffers(zero_hpz_partition_size=2),
        "train.batch_size=12",
        "train.micro_batch_tokens=30",
    ]
    configs = {
        "full": configure("xlm-roberta-xl", settings),
        "LoRA": configure("llama", [SFT, LORA, *settings]),
    }
    for name, counted in count_on(4, configs).items():
        assert_same_training(counted["steps"], count(only_rank(), configs[name])["steps"])
        for step in counted["steps"]:
            across = sum(elements for elements, _, ranks in step["gathers"] if ranks == 4)
            assert step["micro-batches"] > 1 and {ranks for _, _, ranks in step["gathers"]} == {2, 4}
            assert across <= counted["weights"] < gathered_elements(step) / 2


def test_a_run_with_hierarchical_shards_resumes_on_any_ranks(make_config, small_buffers, tmp_path):
    config = make_config(tmp_path / "run", small_buffers(zero_hpz_partition_size=2))
    train_each([load_config(config, [f"train.stop_after={step}"]) for step in (1, 2)], ranks=4)
    train_each([load_config(config, ["train.stop_after=3"])], ranks=2)
    resumed, unbroken = train_here(config), train_here(make_config(tmp_path / "unbroken"))
    assert logged(resumed.output, "loss") == pytest.approx(logged(unbroken.output, "loss"), rel=1e-4)


def test_all_ranks_decode_at_the_lengths_of_rank_0(make_config, pairs, tmp_path):
    settings = [f"{PLUG_INS}:RoundsDifferently", f"data.valid={pairs / 'valid.jsonl'}", "train.steps=1"]
    settings += [
        "train.micro_batch_tokens=64",
        "method.decoding={length_beams: 1}",
        "train.timeout_minutes=1",
    ]
    configs = [make_config(tmp_path / name, *settings) for name in ("two", "one")]
    outcomes = [*train_each(configs[:1], ranks=2), train_here(configs[1])]
    two, one = (read_jsonl(open_run(outcome.output).path / "samples.jsonl") for outcome in outcomes)
    assert two[0]["samples"] == one[0]["samples"]
