"""An unfinished run is read straight from its shards, and answers as its export does."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import dstrain
from dstrain.checkpoint.manifest import FileRecord
from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from dstrain.inference import run_loading
from dstrain.inference.replicas import load_model
from dstrain.models.hf import export_format
from dstrain.runs.export import Export
from dstrain.runs.folder import RunFolder
from dstrain.storage import atomic
from tests.launching import train_here
from tests.reference import saved_tensors
from tests.release import record
from tests.release.test_release import RELEASE

LORA, BOTTLENECK = "model.adapter={kind: lora, rank: 2}", "model.adapter={kind: bottleneck, reduction: 4}"
SFT = "method={name: sft, decoding: {max_new_tokens: 4}}"
BLOCKS = "method={name: diffusion, block_size: 2, decoding: {max_new_tokens: 4}}"


def assert_loads_as_its_export(run, export, rows):
    exported = dstrain.load(dstrain.export(run, export))
    with mock.patch.object(export_format, "write_safetensors", side_effect=AssertionError("wrote weights")):
        direct = dstrain.load(run)
    torch.testing.assert_close(direct.network.state_dict(), exported.network.state_dict(), rtol=0, atol=0)
    assert direct.network.vocabulary.kept.equal(exported.network.vocabulary.kept)
    assert direct.generate(record.PROMPTS) == exported.generate(record.PROMPTS)
    ours, theirs = (dstrain.evaluate(model, rows, ["loss"], limit=2, draws=2) for model in (direct, exported))
    assert ours == theirs


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("xlm-roberta", ["model.trim_vocab=true", "train.precision=bf16"]),
        ("xlm-roberta", [LORA, "model.max_positions=200"]),
        ("xlm-roberta", ["method.name=cmlm", LORA]),
        ("t5", [SFT, BOTTLENECK]),
        ("llama", [BLOCKS, LORA]),
        ("gpt2", [BLOCKS, LORA, "model.init=random"]),
    ],
)
def test_an_unfinished_run_loads_as_its_export_would_and_writes_no_weights(
    make_config, masked_model, lm, pairs, tmp_path, kind, overrides
):
    base = masked_model() if kind == "xlm-roberta" else lm(kind)
    stopped = "train.stop_after=1", "train.warmup_steps=0"
    train_here(make_config(tmp_path / "run", f"model.name={base}", *stopped, *overrides))
    assert_loads_as_its_export(tmp_path / "run", tmp_path / "export", pairs / "valid.jsonl")


@pytest.mark.parametrize("name", ["bilevel", "cmlm", "diffusion", "sft"])
def test_so_does_a_run_that_the_release_wrote_on_two_ranks(name, tmp_path):
    assert_loads_as_its_export(RELEASE / "runs" / name, tmp_path / "export", RELEASE / "rows.jsonl")


def test_a_method_finds_what_it_learned_while_it_loads(tmp_path):
    def learned(folder):
        return {path.name: path.read_bytes() for path in (folder / "learned").iterdir()}

    seen, run = [], RELEASE / "runs/bilevel"
    load_model(run, torch.device("cpu"), torch.float32, lambda m: seen.append(learned(m.architecture.folder)))
    assert seen == [learned(dstrain.export(run, tmp_path / "export"))]


@pytest.fixture(scope="module")
def two_steps(make_config, tmp_path_factory):
    config = make_config(tmp_path_factory.mktemp("run"), "checkpoint.every_steps=1", "train.stop_after=2")
    return Path(train_here(config).output)


@pytest.mark.parametrize(
    ("owner", "name", "step"),
    [(run_loading, "find_damage", 2), (Export, "of", 2), (Export, "write_description", 1)],
)
def test_the_run_may_save_and_prune_during_the_load(two_steps, tmp_path, messages, owner, name, step):
    run, original = RunFolder(shutil.copytree(two_steps, tmp_path / "run")), getattr(owner, name)
    later = run.checkpoint(2).rename(tmp_path / "later")

    def after_the_next_save(*arguments):
        if later.exists():
            later.rename(run.checkpoint(2))
            atomic.discard(run.checkpoint(1))
        return original(*arguments)

    with mock.patch.object(owner, name, after_the_next_save):
        weights = dstrain.load(run.path).network.weights()
    torch.testing.assert_close(weights, saved_tensors(two_steps, step=step), rtol=0, atol=0)
    assert "damaged" not in messages()


def load_on_rank(ranks, run, pruned):
    """Load `run`. Then load `pruned`, whose latest checkpoint goes just as rank 1 comes to open it."""
    with mock.patch.object(FileRecord, "verify", autospec=True, side_effect=FileRecord.verify) as verify:
        load_model(run, torch.device("cpu"), torch.float32, ranks=ranks)
    latest, original = RunFolder(Path(pruned)).checkpoint(2), Export.of

    def open_late(folder, checkpoint):
        if checkpoint.folder != latest:
            return original(folder, checkpoint)
        export = original(folder, checkpoint) if ranks.is_main else None
        ranks.barrier()
        return export or atomic.discard(latest) or original(folder, checkpoint)

    with mock.patch.object(Export, "of", open_late):
        weights = load_model(pruned, torch.device("cpu"), torch.float32, ranks=ranks).network.weights()
    torch.testing.assert_close(weights, saved_tensors(pruned, step=1), rtol=0, atol=0)
    return ranks.post_to_all(" ".join(call.args[1].name for call in verify.call_args_list))


def test_ranks_share_the_checksums_and_agree_on_a_checkpoint(two_steps, tmp_path):
    places = {"run": str(RELEASE / "runs/sft"), "pruned": str(shutil.copytree(two_steps, tmp_path / "run"))}
    hashed = run_job(Job(f"{__name__}:load_on_rank", places), 2)
    assert hashed == ["extras.safetensors rank-00001.safetensors", "rank-00000.safetensors"]
