"""Every method's CUDA path, on two ranks that each have a pretended GPU."""

import json
import math

import pytest

import dstrain
from dstrain.config.loading import load_config
from dstrain.runs.folder import open_run
from dstrain.runs.jsonl import read_jsonl
from tests import tiny
from tests.launching import train_here
from tests.methods.bilevel.tasks import write_tasks
from tests.pretended.jobs import harness_answers
from tests.pretended.launch import on_pretended_gpus
from tests.reference import logged

pytest.importorskip("triton")

FLASH, LOSS = "kernel flash", "kernel row_loss_kernel"
SPARSE = [f"kernel range_{part}_kernel" for part in ("forward", "query_gradient", "key_gradient")]
SHORT = "method.decoding={max_new_tokens: 2}"
BILEVEL = [
    "method.name=bilevel",
    "method.inner_steps=2",
    "method.prefix_length=2",
    "method.outer_batch_size=2",
]
METHODS = {
    "diffusion": (None, ["method.decoding={steps: 2}"], {FLASH, LOSS, "kernel mask_kernel"}),
    "blocks": ("qwen2", ["method.name=diffusion", "method.block_size=4", SHORT], {*SPARSE, LOSS}),
    "cmlm": (None, ["method.name=cmlm", "method.decoding={steps: 2}"], {FLASH, LOSS}),
    "canvas": (
        "qwen3",
        ["method.name=diffusion", "method.canvas=2", "method.anneal_steps=2", SHORT],
        {FLASH, LOSS},
    ),
    "sft": ("qwen3", ["method.name=sft", "method.neftune_alpha=1", SHORT], {FLASH, LOSS}),
    "experts": ("mixtral", ["method.name=sft", SHORT], {LOSS}),
    "t5": ("t5", ["method.name=sft", SHORT], {"kernel masked attention", LOSS}),
    "bilevel": (
        "qwen3",
        [*BILEVEL, SHORT],
        {FLASH, LOSS, "kernel row_product_kernel", "kernel advance_kernel"},
    ),
}
ROW_METRICS = ["validation={metrics: [elbo], draws: 2}", "checkpoint.best_metric=valid_chrf"]
VARIANTS = {
    **{f"{method}{suffix}": (method, extra) for method in METHODS for suffix, extra in (
        ("", []), (", checkpointed", ["train.gradient_checkpointing=true"]))},
    "diffusion, dropout": ("diffusion", ["model.dropout=0.1", "train.gradient_checkpointing=true"]),
    "cmlm, dropout": ("cmlm", ["model.dropout=0.1"]),
    "diffusion, offloaded": ("diffusion", ["deepspeed=zero3_offload", "model.trim_vocab=true"]),
    "blocks, LoRA": ("blocks", ["model.adapter={kind: lora}", *ROW_METRICS]),
    "sft, LoRA and a reference": ("sft", ["model.adapter={kind: lora}", "method.kl_weight=0.1"]),
}  # fmt: skip


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("pretended")


@pytest.fixture(scope="module")
def configure(make_config, lm, scratch):
    tasks = write_tasks(scratch)
    valid = tiny.write_rows(scratch / "valid.jsonl", tiny.make_rows(2, seed=1, longest=3))

    def make(name, *overrides):
        method, extra = VARIANTS[name]
        kind, settings, _ = METHODS[method]
        settings = [*settings, *extra, "train.steps=2", "train.batch_size=3", "train.lr=1e-3"]
        settings += ["train.precision=auto", f"data.valid={valid}", "validation.samples=1"]
        settings += [f"model.name={lm(kind)}"] if kind else []
        settings += [f"data.train={tasks}", "data.max_length=96"] * (method == "bilevel")
        return load_config(make_config(scratch / "runs" / name, *settings), overrides).anchored()

    return make


@pytest.fixture(scope="module")
def results(configure, scratch):
    small = ("train.batch_size=8", "train.micro_batch_tokens=20", "method.inner_steps=9")
    counted = {name: configure(name, *small[: 2 + ("bilevel" in name)]) for name in COUNTED}
    runs, counted = (
        {name: config.model_dump(mode="json") for name, config in configs.items()}
        for configs in ({name: configure(name) for name in VARIANTS}, counted)
    )
    arguments = {"runs": runs, "counted_runs": counted, "harness_runs": HARNESS, "scratch": str(scratch)}
    return on_pretended_gpus("tests.pretended.jobs:everything", **arguments)


COUNTED = ["diffusion", "diffusion, dropout", "blocks", "cmlm", "sft, LoRA and a reference", "t5", "bilevel"]
COUNTED += ["experts"]
HARNESS = ["diffusion", "blocks", "cmlm", "sft", "t5"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kernel", "advance_kernel is launched on cuda:0, with a tensor on cpu"),
        ("collective", "NCCL's all_reduce runs on cuda:0, and got a tensor on cpu"),
        ("matmul", "matmul got tensors on cuda:0 and on cpu"),
        ("wrong GPU", "advance_kernel is launched on cuda:0, with a tensor on cuda:1"),
        ("backward", "mul got tensors on cuda:0 and on cpu"),
        ("numpy", "numpy cannot take a tensor on cuda:0"),
    ],
)
def test_a_planted_fault_is_caught(results, fault, message):
    assert message in results["planted"][fault]


@pytest.mark.parametrize("name", HARNESS)
def test_lm_eval_gives_the_likelihoods_that_it_gives_on_the_host(results, configure, name):
    seen, on_host = results["harness"][name], harness_answers(dstrain.load(configure(name).output))
    assert seen["likelihoods"] == pytest.approx(on_host["likelihoods"], rel=0.03) and len(seen["texts"]) == 1


@pytest.mark.parametrize("name", VARIANTS)
def test_a_method_trains_validates_resumes_and_generates(results, configure, name):
    config, seen = configure(name), results["runs"][name]
    folder, kernels = open_run(config.output), METHODS[VARIANTS[name][0]][2]
    starts = read_jsonl(folder.path / "starts.jsonl")
    assert [(start["step"], start["device"], start["ranks"]) for start in starts] == [
        (0, "cuda", 2),
        (1, "cuda", 2),
    ]
    assert len(read_jsonl(folder.path / "samples.jsonl")) == 1 and len(seen["texts"]) == 2
    assert kernels - ({LOSS} if "reference" in name else set()) <= seen["training"].keys()
    assert "kernel cuDNN attention" not in seen["training"] | seen["generating"]
    if "dropout" in name:
        assert (
            "kernel flash with dropout" in seen["training"]
            and "kernel masked attention" not in seen["training"]
        )
        assert all(map(math.isfinite, logged(config.output, "grad_norm")))
        return
    on_the_cpu = train_here(config, f"output={config.output}-cpu").output
    for key, tolerance in (
        ("loss", 0.02),
        ("grad_norm", 0.05),
        ("valid_loss", 0.02),
        ("hypergrad_norm", 0.1),
    ):
        expected = [value and pytest.approx(value, rel=tolerance) for value in logged(on_the_cpu, key)]
        assert logged(config.output, key) == expected, key


def test_every_kernel_passes_its_self_check(results):
    assert results["fallbacks"] == []
    assert {passed for _, passed, _ in results["doctor"]} == {True}
    assert sum(topic == "kernels" for topic, _, _ in results["doctor"]) == 9


def test_kernels_are_launched_on_the_gpu_of_their_tensors(results):
    launched = {key for key in results["other GPU"] if key.startswith("kernel ")}
    assert launched == {f"kernel {name}_kernel" for name in ("mask", "row_loss", "row_product", "advance")}


@pytest.mark.parametrize("name", COUNTED)
def test_a_micro_batch_waits_at_most_once_and_the_rest_of_a_step_five_times(results, name):
    seen = results["waits"][name]
    assert len(seen["micro-batches"]) > 1
    assert max(events.get("wait", 0) for events in seen["micro-batches"]) <= 1
    assert seen["rest"]["wait"] <= 5
    assert seen["rest"]["collective"] <= 3, "the persistent weights, the gradient's norm and the metrics"


def test_masks_are_drawn_once_by_the_kernel(results):
    seen = results["waits"]["diffusion"]
    assert seen["rest"]["kernel mask_kernel"] == len(seen["micro-batches"])


def test_bench_counts_the_waits_and_writes_a_trace(results, scratch):
    bench = results["bench"]
    assert 1 <= bench["waits_per_step"] - bench["micro_batches_per_step"] <= 5
    assert bench["hardware"]["gpu"] == "Pretended" and bench["host_seconds_per_step"] > 0
    events = json.loads((scratch / "trace.json").read_text())["traceEvents"]
    assert "dstrain step" in {event.get("name") for event in events}


def test_the_head_is_padded_for_tensor_cores_and_summed_in_place(results):
    head = results["head"]
    widths = {key for key in head["events"] if key.startswith("linear ")}
    assert "linear 24" in widths and "linear 21" not in widths
    assert head["events"]["kernel fp32 accumulation"] > 0
    assert max(head["errors"]) < 0.03


def test_flash_attention_takes_dropout_and_heads_up_to_256(results):
    assert results["attention"] == {
        "256 bfloat16": ["kernel flash with dropout"],
        **dict.fromkeys(["264 bfloat16", "12 bfloat16", "8 float32"], ["kernel masked attention"]),  # noqa: RUF024
    }
