"""`train.compile`, under ZeRO-3 on two ranks."""

import os
from functools import partial
from unittest import mock

import pytest
import torch

from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from tests import tiny
from tests.engine.counting import STEPS, gathers, loop_of
from tests.launching import dstrain, train_here
from tests.reference import logged


def steps_on_rank(ranks, configs):
    from torch._dynamo.utils import counters

    torch._dynamo.config.fail_on_recompile_limit_hit = True
    results = []
    for config in configs:
        loop, steps = loop_of(config, ranks), []
        for step in range(1, STEPS + 1):
            before = counters["stats"]["unique_graphs"]
            with gathers() as gathered:
                metrics, _ = loop.take_step(step)
            steps.append(
                metrics | {"graphs": counters["stats"]["unique_graphs"] - before, "gathers": len(gathered)}
            )
        loop.train_module.engine.close()
        results.append(steps)
    return results


@pytest.mark.parametrize("kind", ["xlm-roberta-xl", "llama", "t5"])
def test_layers_compile_once_for_all_shapes_to_the_same_loss(make_config, lm, tmp_path, kind):
    settings = ["deepspeed=tests/engine/nothing_gathered.json", "train.lr=1e-3"]
    if "bert" in kind:
        model = tiny.save_masked_model(tmp_path, kind, num_hidden_layers=3)
        settings += [f"model.name={model}", "train.gradient_checkpointing=true"]
    else:
        settings += [f"model.name={lm(kind)}", "method.name=sft"]
    configs = [make_config("unused", *settings, f"train.compile={on}") for on in ("false", "true")]
    arguments = {"configs": [config.anchored().model_dump(mode="json") for config in configs]}
    eager, compiled = run_job(Job(f"{__name__}:steps_on_rank", arguments), 2)
    assert len({step["tokens"] for step in compiled}) == STEPS
    for key in ("loss", "grad_norm", "gathers"):
        assert [step[key] for step in compiled] == pytest.approx([step[key] for step in eager], rel=1e-4)
    first, *later = (step["graphs"] for step in compiled)
    assert first > 1 and later == [0, 0]


def graphs_on_rank(ranks, configs):
    """Tracing alone, which is quick, on the route that AMD's cores with AVX-512 take."""
    counts = []
    with (
        mock.patch.object(torch, "compile", partial(torch.compile, backend="eager")),
        mock.patch("dstrain.kernels.matmul.prefers_onednn", lambda: True),
    ):
        for config in configs:
            torch.compiler.reset()
            counts.append([step["graphs"] for step in steps_on_rank(ranks, [config])[0]])
    return counts


@pytest.mark.parametrize("adapter", ["null", "{kind: lora}", "{kind: bottleneck}"])
def test_more_layers_need_no_more_graphs(make_config, tmp_path, adapter):
    models = [tiny.save_masked_model(tmp_path / str(depth), num_hidden_layers=depth) for depth in (3, 6)]
    settings = ["train.compile=true", "model.dropout=0.1", f"model.adapter={adapter}"]
    configs = [make_config("unused", f"model.name={model}", *settings) for model in models]
    arguments = {"configs": [config.model_dump(mode="json") for config in configs]}
    shallow, deep = run_job(Job(f"{__name__}:graphs_on_rank", arguments), 1)
    assert shallow == deep and deep[0] > 1 and deep[1:] == [0, 0]


def test_blocks_and_annealing_need_no_graph_for_each_batch(make_config, lm):
    settings = ["train.compile=true", f"model.name={lm()}", "method.name=diffusion"]
    configs = [make_config("unused", *settings, f"method.{key}=4") for key in ("block_size", "anneal_steps")]
    arguments = {"configs": [config.model_dump(mode="json") for config in configs]}
    for first, *later in run_job(Job(f"{__name__}:graphs_on_rank", arguments), 1):
        assert first > 1 and later == [0, 0]


def test_without_a_compiler_it_says_so_and_goes_on(make_config, tmp_path):
    config = make_config(tmp_path / "run", "train.steps=2")
    (tmp_path / "config.json").write_text(config.model_dump_json())
    variables = {
        **os.environ,
        "CXX": str(tmp_path / "absent"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
    }
    result = dstrain("train", tmp_path / "config.json", "train.compile=true", "--ranks", 1, env=variables)
    assert result.returncode == 0, result.stderr
    assert "train.compile is set, but training goes on without it: nothing can be compiled" in result.stderr
    expected = logged(train_here(config, f"output={tmp_path / 'eager'}").output, "loss")
    torch.testing.assert_close(logged(config.output, "loss"), expected, rtol=1e-5, atol=0)
