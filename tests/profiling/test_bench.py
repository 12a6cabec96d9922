"""What `bench` counts. Its times are checked on a fake clock."""

import json
import os
import runpy
import subprocess
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dstrain.api.bench import bench as bench_job
from dstrain.cli.bench import _lines
from dstrain.config.loading import load_config
from dstrain.data.batches import MicroBatch
from dstrain.engine.zero import Engine
from dstrain.errors import DstrainError
from dstrain.methods.diffusion.method import Diffusion
from dstrain.planning.flops import FlopCounter
from dstrain.planning.synthetic import SyntheticLengths
from dstrain.profiling import benchmark, hardware, stopwatch
from dstrain.training.spec import build_run_spec
from dstrain.training.train_module import TrainModule
from tests.launching import dstrain, only_rank
from tests.loading import untrained

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(hardware, "_SIDES", (64,))
    monkeypatch.setattr(hardware, "_LEAST_SECONDS", 0.01)

    def run(config, lengths=None, sizes=(4096,)):
        with mock.patch.dict(os.environ):
            return asdict(
                benchmark.run_benchmark(config, lengths, only_rank(), list(sizes), warmup=1, steps=2)
            )

    return run


@pytest.mark.parametrize(
    ("method", "kind", "added"),
    [
        ("diffusion", None, "<s> </s> </s>"),
        ("cmlm", None, "<s> </s> <s> </s>"),
        ("sft", "llama", "</s>"),
        ("sft", "t5", "</s> </s>"),
        ("bilevel", "t5", "prefix prefix </s> </s>"),
    ],
)
def test_every_method_is_benched_from_its_sizes_alone(
    bench, make_config, masked_model, lm, tmp_path, method, kind, added
):
    (tmp_path / "config.json").write_bytes(
        ((lm(kind) if kind else masked_model()) / "config.json").read_bytes()
    )
    own = ["method.inner_steps=3", "method.prefix_length=2"] * (method == "bilevel")
    config = make_config(
        tmp_path / "run", f"model.name={tmp_path}", f"method.name={method}", "data.train=absent", *own
    )
    result = bench(config, SyntheticLengths(prompt=9, response=4))
    assert (result["method"], result["synthetic"], result["padding_share"]) == (method, True, 0)
    assert result["tokens_per_step"] == 7 * (9 + 4 + len(added.split()))
    assert result["seconds"].keys() == {
        "data",
        "forward",
        "backward",
        "optimiser",
        *["outer step"] * bool(own),
    }
    assert result["steps"] == (3 if own else 2), "whole rounds of inner steps"
    assert not (tmp_path / "run").exists()


def test_each_phase_gets_its_own_time_and_the_warm_up_gets_none(bench, make_config, monkeypatch):
    spent = []
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: sum(spent)))

    def lasting(seconds, work):
        return lambda *arguments: spent.append(seconds) or work(*arguments)

    for name, seconds in (("forward", 10), ("backward", 20), ("step", 7.5)):
        monkeypatch.setattr(Engine, name, lasting(seconds, getattr(Engine, name)))
    monkeypatch.setattr(Diffusion, "before_step", lambda self, examples, step: spent.append(step) or {})

    # Steps 2 and 3 are timed. Each has 7 examples of 16 tokens, in two micro-batches.
    result = bench(make_config("unused"), SyntheticLengths(prompt=9, response=4), sizes=[64])
    assert result["seconds"] == {"data": 2.5, "forward": 20, "backward": 40, "optimiser": 7.5}
    assert (result["seconds_per_step"], result["tokens_per_s"]) == (70, 1.6)


def test_compiled_layers_count_the_same_operations(bench, make_config, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    eager, compiled = (bench(make_config("unused", f"train.compile={on}")) for on in ("false", "true"))
    operations = [result["flops_per_s"] * result["seconds_per_step"] for result in (eager, compiled)]
    assert operations[0] > 0
    assert operations[1] == pytest.approx(operations[0])


def test_the_plain_path_shows_its_padding(bench, make_config, lm):
    config = make_config("unused", f"model.name={lm('bloom')}", "method.name=sft", "data.max_length=64")
    steps = [list(map(len, build_run_spec(config).step_source(step))) for step in (2, 3)]
    padding = sum(max(lengths) - length for lengths in steps for length in lengths)
    assert padding > 0
    assert bench(config)["padding_share"] == pytest.approx(padding / (padding + sum(map(sum, steps))))


def test_the_count_of_operations_is_pytorchs_own(make_config):
    config = make_config("unused", "method.length_weight=0")
    (method, network), example = untrained(config), build_run_spec(config).train[0]
    batch, arithmetic = (
        MicroBatch([example], [0], seed=0, step=1),
        FlopCounter(method, network.requires_grad_()),
    )
    with FlopCounterMode(display=False) as counter:
        method.loss(network, batch)["tokens"].backward()
    counts = {str(operation): count for operation, count in counter.get_flop_counts()["Global"].items()}
    attention = 12 * 16 * 2 * len(example) ** 2
    assert arithmetic.collect([batch]) == counts["aten.mm"] + counts["aten.addmm"] + attention


def test_out_of_memory_ends_a_sweep_or_gets_advice(bench, make_config, monkeypatch):
    accumulate = TrainModule.accumulate

    def within_memory(train_module, examples, step):
        if train_module.config.micro_batch_tokens > 50:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return accumulate(train_module, examples, step)

    monkeypatch.setattr(TrainModule, "accumulate", within_memory)
    result = bench(make_config("unused"), sizes=[40, 80, 160])
    assert (result["micro_batch_tokens"], result["too_large"]) == (40, [80, 160])
    with pytest.raises(DstrainError, match=r"Lower train\.micro_batch_tokens from 80"):
        bench(make_config("unused"), sizes=[80])


def test_a_sweep_on_two_ranks_names_the_best(make_config, tmp_path):
    config = make_config(tmp_path / "run")
    (tmp_path / "config.json").write_text(load_config(config).model_dump_json())
    shown = dstrain(
        "bench",
        tmp_path / "config.json",
        "--ranks",
        2,
        "--sweep",
        "30,400",
        "--steps",
        2,
        "--json",
        "--trace",
        tmp_path / "trace.json",
    )
    result, spec = json.loads(shown.stdout), build_run_spec(config)
    tokens = sum(len(example) for step in (3, 4) for example in spec.step_source(step))
    assert [trial["tokens_per_step"] for trial in result["sweep"]] == [tokens / 2] * 2
    assert result["tokens_per_s"] == max(trial["tokens_per_s"] for trial in result["sweep"])
    few, one = result["sweep"]
    assert few["gathers_per_step"] > one["gathers_per_step"] > 0
    assert few["gathered_bytes_per_step"] > one["gathered_bytes_per_step"] > 0
    assert result["waits_per_step"] == 0 and result["host_seconds_per_step"] > 0
    traced = [event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert traced.count("dstrain step") == 1 and "aten::addmm" in traced
    assert all(word in "\n".join(_lines(result)) for word in ("gathers", "waits", "host time"))
    assert result["versions"]["torch"].startswith(torch.__version__.partition("+")[0])


def test_a_trace_that_cannot_be_written_is_refused_first(make_config, tmp_path):
    for place in (tmp_path, tmp_path / "absent/trace.json"):
        with pytest.raises(DstrainError, match="Cannot write the trace"):
            bench_job(make_config("unused"), trace=place)


def test_a_micro_batch_of_the_xxl_recipe_gathers_each_layer_twice():
    shown = subprocess.check_output([sys.executable, BENCHMARKS / "host_time.py", "--steps=1"], text=True)
    result = json.loads(shown.splitlines()[-1])
    assert 96 <= result["gathers"] <= 110 and result["gathered / weights"] <= 2.2


def test_gpu_checks_kernel_script_needs_only_torch_and_triton():
    toy = ["--width=16", "--vocabulary=50", "--rows=4", "--shard=100", "--repeats=1", "--backend=eager"]
    absent = "import sys, runpy; sys.modules.update(dict.fromkeys(['transformers', 'deepspeed', 'pydantic']))"
    code = f"{absent}; runpy.run_path({str(BENCHMARKS / 'kernel_speed.py')!r}, run_name='__main__')"
    _, *lines = map(
        json.loads, subprocess.check_output([sys.executable, "-c", code, *toy], text=True).splitlines()
    )
    assert sum("ms" in line for line in lines if line["by"] != "liger") == 4 * 3 + 2, lines


def test_gpu_checks_step_script(bench, masked_model, monkeypatch, capsys):
    def here(recipe, overrides, **options):
        return bench(load_config(recipe, overrides), SyntheticLengths())

    monkeypatch.setattr("dstrain.bench", here)
    toy = [f"model.name={masked_model('xlm-roberta-xl')}", "data.max_length=32"]
    runpy.run_path(str(BENCHMARKS / "xl_step.py"))["main"](toy)
    assert json.loads(capsys.readouterr().out)["tokens_per_step"] == 8 * 32
