"""Plans of the shipped recipes, with no download and no data."""

import json
import re
import shlex
import sys

import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

import dstrain
from dstrain import recipes
from dstrain.api.submit import submit
from dstrain.cli import app
from dstrain.methods.diffusion.method import Diffusion
from dstrain.planning.memory import Memory
from dstrain.runs.folder import RunFolder
from dstrain.scheduler.site import Site
from tests.cluster.processes import run
from tests.launching import train_here

GIB = 2**30
XXL = "diffusion-xlmr-xxl"
PAPERS = [name for name in recipes.names() if name != "quickstart"]


@pytest.fixture(autouse=True)
def _without_the_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def planned(*words):
    result = CliRunner().invoke(app, ["plan", *words], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.mark.parametrize("name", PAPERS)
def test_a_recipe_fits_the_cluster_that_it_names(name):
    shape = shlex.split(re.search(r"dstrain submit (.*) --time", recipes.text(name))[1])
    plan = json.loads(planned(*shape, "--json"))
    assert plan["fits"] is True
    assert plan["bytes_per_rank"] <= float(shape[shape.index("--gpu-memory") + 1]) * GIB
    assert not any("rough guess" in line for line in plan["assumptions"])
    if name.startswith("bilevel"):
        assert min(plan["memory"][part] for part in ("instruction", "double-backward graph")) > 0
        assert plan["memory"]["second-order vectors"] == 12 * plan["trained_parameters"] // plan["ranks"]
    if name == XXL:
        assert round(plan["parameters"] / 1e9, 2) == 10.71
        assert 96 <= plan["gathers_per_micro_batch"] <= 110
        # In bf16 a weight takes 2 bytes, its gradient 4, and its master copy and two moments 12.
        # The length head adds a few per cent.
        shards = {"weights": 2, "gradients": 4, "optimiser": 12}
        shards = {part: size * 10.71e9 / 64 for part, size in shards.items()}
        assert {part: plan["memory"][part] for part in shards} == pytest.approx(shards, rel=0.04)
        layer_inputs = 48 * 32_768 * 4096 * 2  # which gradient checkpointing keeps
        assert plan["memory"]["activations"] > layer_inputs


def test_the_plan_of_blocks_counts_both_copies():
    def plan(recipe):
        return json.loads(planned(recipe, "--prompt-tokens", "63", "--response-tokens", "63", "--json"))

    full, blocks = plan("diffusion-smollm2"), plan("block-diffusion-smollm2")
    # Of 128 tokens, all but the last block are clean, and the five blocks from the response on are noisy.
    assert (full["micro_batch_tokens"], blocks["micro_batch_tokens"]) == (32 * 127, 21 * (112 + 80))
    assert 1.4 < blocks["flops_per_step"] / full["flops_per_step"] < 192 / 127


def test_a_rank_needs_all_its_parts_and_nothing_of_the_hosts(make_config, monkeypatch):
    memory = Memory({"weights": 1, "activations": 20, "backward pass": 300}, offloaded=4000, host=50_000)
    monkeypatch.setattr("dstrain.planning.result.estimate_memory", lambda job: memory)
    plan = dstrain.plan(make_config("unused"))
    assert (plan.bytes_per_rank, plan.host_bytes_per_node) == (321, 50_000)


def test_the_planned_checkpoint_is_the_size_of_a_real_ones_tensors(make_config, tmp_path):
    config = make_config(tmp_path, "model.adapter={kind: lora}", "train.steps=1")
    plan = dstrain.plan(config)
    train_here(config)
    saved = load_file(RunFolder(tmp_path).checkpoint(1) / "rank-00000.safetensors")
    assert plan.checkpoint_bytes == sum(tensor.nbytes for tensor in saved.values())


def test_each_remedy_for_a_job_that_is_too_large_fits():
    site = Site(nodes=1, gpus_per_node=4, gpu_memory=40)
    plan = dstrain.plan("diffusion-xlmr-xl", site=site)
    assert not plan.fits and plan.remedies
    for remedy in (plan.remedies[0], plan.remedies[-1]):
        larger = site.model_copy(update={"nodes": remedy.nodes})
        assert dstrain.plan("diffusion-xlmr-xl", remedy.overrides, site=larger).fits


def test_a_plan_leaves_no_address_space_behind():
    """A process that has more of it than the machine has memory can no longer fork."""
    program = (
        "import dstrain, psutil\n"
        "for _ in range(2):\n"
        "    dstrain.plan('diffusion-xlmr-xl')\n"
        "    print(psutil.Process().memory_info().data)"
    )
    first, second = map(int, run([sys.executable, "-c", program], HF_HUB_OFFLINE="1").stdout.split())
    assert second - first < GIB / 4


def test_a_step_takes_at_least_the_hosts_time():
    site = Site(nodes=8, gpus_per_node=8)
    usual, boundless = (dstrain.plan(XXL, site=site, tflops=rate, bandwidth=rate) for rate in (None, 1e9))
    assert 0 < usual.host_seconds_per_step < usual.seconds_per_step
    assert boundless.seconds_per_step == pytest.approx(usual.host_seconds_per_step)
    assert "for the host" in boundless.assumptions[1]


def test_hierarchical_shards_and_fp32_sums_have_their_costs(tmp_path):
    def plan(*overrides):
        return dstrain.plan(XXL, overrides, site=Site(nodes=8, gpus_per_node=8), bandwidth=1)

    zero = {"stage": 3, "stage3_max_reuse_distance": 0, "zero_hpz_partition_size": 8}
    (file := tmp_path / "hpz.json").write_text(json.dumps({"zero_optimization": zero}))
    usual, hierarchical, in_fp32 = plan(), plan(f"deepspeed={file}"), plan("train.reduce_in_fp32=true")
    assert hierarchical.memory["hierarchical shards"] == pytest.approx(2 * usual.trained_parameters / 8)
    assert hierarchical.seconds_per_step < 0.75 * usual.seconds_per_step
    gradients = 2 * usual.trained_parameters * usual.micro_batches_per_step * 63 / 64
    more = in_fp32.communicated_bytes_per_step - usual.communicated_bytes_per_step
    assert more == pytest.approx(gradients)
    with pytest.raises(dstrain.UserError, match="is 8, which does not divide the 12 ranks"):
        dstrain.plan(XXL, [f"deepspeed={file}"], site=Site(nodes=3, gpus_per_node=4))


def test_the_page_says_what_would_fit():
    page = planned(XXL, "--nodes", "1", "--gpus-per-node", "1", "--gpu-memory", "24")
    assert "The job does not fit" in page and "--nodes" in page
    assert all(
        part in page for part in ("weights", "gathered layers", "loss chunk", "A checkpoint", "TFLOP/s")
    )


def test_a_loss_that_cannot_run_on_shapes_gets_a_guess(make_config, monkeypatch):
    monkeypatch.setattr(Diffusion, "loss", lambda *_: {}["rank"])
    plan = dstrain.plan(make_config("unused"))
    assert "rough guess" in plan.assumptions[-1] and plan.memory["activations"] > 0


def test_submit_plans_first(make_config, tmp_path):
    with pytest.raises(dstrain.UserError, match="does not fit"):
        submit(make_config(tmp_path / "run"), site=Site(gpu_memory=1), dry_run=True)


def test_a_rehearsal_measures_what_was_planned(make_config, masked_model, tmp_path):
    """On a model whose shards and activations outweigh Python itself."""
    sizes = {
        "model_type": "xlm-roberta-xl",
        "hidden_size": 1024,
        "num_hidden_layers": 8,
        "vocab_size": 50_000,
    }
    sizes |= {"num_attention_heads": 8, "intermediate_size": 4096, "max_position_embeddings": 130}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    config = make_config(
        tmp_path / "run", f"model.name={tmp_path}", "train.batch_size=64", "train.precision=bf16"
    )
    plan = dstrain.plan(config, site=Site(gpus_per_node=4, gpu_memory=40), synthetic=True, rehearse=True)
    assert plan.rehearsal.peak_bytes == pytest.approx(plan.rehearsal.predicted_bytes, rel=0.25)
    assert plan.rehearsal.peak_bytes > 1.5 * GIB
    assert not (tmp_path / "run").exists()
